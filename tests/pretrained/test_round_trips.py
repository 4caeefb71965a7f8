"""What transformers wrote loads bit for bit, each rank reading its own part, and exports as it was."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM

import parcomp
from tests.models import VOCAB, on_meta, ragged, tiny, tokens
from tests.oracle import Trial, compare, one_batch, weights
from tests.pretrained.files import assert_same, bytes_read, on_first_rank, saved, small_chunks, state, stored
from tests.ranks import clean_environment, on_ranks
from tests.training.plain_models import ConvNet, FewRows, TiedLinears, build, draw

slow = pytest.mark.slow


def check_round_trip(folder, family, overrides, plan):
    twin = tiny(family, **overrides)
    source = saved(twin, folder / "source", max_shard_size="100KB")
    with small_chunks(), bytes_read() as sizes:
        model = parcomp.compile(on_meta(family, **overrides), parcomp.Plan(**plan), weights=source)
    assert sum(sizes) == sum(p.local.nbytes for p in model.parameters())
    assert_same(state(model), state(twin))

    with small_chunks(20_000):
        model.save_pretrained(folder / "out", max_shard_size="100KB")
    assert_same(stored(folder / "out"), stored(source))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((folder / "out" / name).read_text()) == json.loads((source / name).read_text())
    ours, theirs = (
        json.loads((x / "model.safetensors.index.json").read_text()) for x in (folder / "out", source)
    )
    assert ours["metadata"] == theirs["metadata"]
    assert {*ours["weight_map"].values()} == {path.name for path in (folder / "out").glob("*.safetensors")}
    return model


@on_ranks(2)
def test_experts_are_merged_and_split_again_a_box_at_a_time(tmp_path):
    # Twelve, since the tenth comes before the second in the order of the alphabet.
    check_round_trip(tmp_path, "mixtral", {"num_local_experts": 12, "layers": 1}, {"shard": 2})
    assert "model.layers.0.block_sparse_moe.experts.11.w3.weight" in stored(tmp_path / "out")


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2", "phi3", "gpt_neox", "gemma3_text", "falcon"])
@on_ranks(2)
def test_family_under_tensor_parallelism(tmp_path, family):
    check_round_trip(tmp_path, family, {}, {"tp": 2})


@slow
@pytest.mark.parametrize(
    "plan",
    [
        {"shard": 2},
        {"shard": 1, "tp": 4},
        {"shard": 4, "nodes": 2, "collectives": "hierarchical", "offload": "optimizer"},
    ],
    ids=["replicas", "shared KV heads", "hierarchical"],
)
@on_ranks(4)
def test_layout(tmp_path, plan):
    check_round_trip(tmp_path, "qwen2", {}, plan)


@on_ranks(2)
def test_loaded_model_has_the_buffers_and_gradients_of_one_built_normally(tmp_path):
    twin, model = tiny(), on_meta().to(torch.bfloat16)  # which would round the rotary's frequencies
    trial = Trial(model, twin=twin, weights=str(saved(twin, tmp_path)), shard=2)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert_same(state(model), state(twin))
    trial.train(one_batch(ragged))


@on_ranks(4)
def test_tied_model_from_meta_trains_and_exports_tied_and_unpadded(tmp_path):
    model = parcomp.compile(on_meta(tie_word_embeddings=True), parcomp.Plan(shard=2, tp=2), seed=3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(3):
        model(**tokens(step + 10 * model.data_rank)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    assert len(optimizer.state) == len(stored(tmp_path)) and "lm_head.weight" not in stored(tmp_path)
    plain, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    assert plain.lm_head.weight.shape == (VOCAB, 64)
    assert_same(weights(plain), weights(model))
    ids = tokens(0)["input_ids"]
    with torch.no_grad():
        compare("logits", {"logits": model.eval()(ids).logits}, {"logits": plain(ids).logits})


def train_and_export(folder, plan):
    trial = Trial(tiny(), example=tokens(0) | {"num_items_in_batch": 1.0}, **plan)
    trial.train(one_batch(tokens))
    trial.model.save_pretrained(folder)
    with torch.no_grad():
        return trial.oracle.model(tokens(1)["input_ids"]).logits


WITHOUT_PARCOMP = """
import sys
sys.modules["parcomp"] = None
import torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
torch.save(model(torch.load(sys.argv[2])).logits.detach(), sys.argv[2])
"""


@slow
@pytest.mark.parametrize(("world", "plan"), [(2, {"tp": 2}), (4, {"shard": 2, "tp": 2})], ids=str)
def test_export_of_an_uneven_vocabulary_gives_the_same_logits_without_parcomp(ranks, tmp_path, world, plan):
    folder, file = tmp_path / "out", tmp_path / "tensor.pt"
    want = ranks.run(world, train_and_export, folder, plan)[0]
    assert {stored(folder)[f"{x}.weight"].shape for x in ("model.embed_tokens", "lm_head")} == {(VOCAB, 64)}
    torch.save(tokens(1)["input_ids"], file)
    subprocess.run([sys.executable, "-c", WITHOUT_PARCOMP, folder, file], check=True, env=clean_environment())
    compare("logits", {"logits": torch.load(file)}, {"logits": want})


@pytest.mark.parametrize(("world", "plan"), [(4, {"shard": 2, "tp": 2}), (3, {"shard": 3})])
@on_ranks()
def test_weights_of_1_6_and_7_rows_with_empty_shards(tmp_path, world, plan):
    twin = build(FewRows)
    twin.layers[0].bias.data[:2] = torch.tensor([-0.0, 1e-42])
    on_first_rank(save_model, twin, tmp_path / "any name.safetensors")
    with torch.device("meta"):
        model = FewRows()
    parcomp.compile(model, parcomp.Plan(**plan), example=draw(FewRows, 0), weights=tmp_path)
    assert any(p.local.numel() == 0 for p in model.parameters())
    model.save_pretrained(tmp_path / "out")
    bits = [
        {k: x.view(torch.int32) for k, x in each.items()} for each in (stored(tmp_path / "out"), state(twin))
    ]
    assert_same(*bits)


@pytest.mark.parametrize("kind", [ConvNet, TiedLinears])
@on_ranks(2)
def test_plain_module_keeps_its_ties_and_persistent_buffers(tmp_path, kind):
    twin = build(kind)
    twin(*draw(kind, 0))  # moves the running statistics
    on_first_rank(save_model, twin, tmp_path / "one.safetensors")  # with one name of a tied weight
    with torch.device("meta"):
        model = kind()
    parcomp.compile(model, parcomp.Plan(shard=2), weights=tmp_path / "one.safetensors")
    assert_same(state(model), state(twin))
    model.save_pretrained(tmp_path / "out")
    assert_same(stored(tmp_path / "out"), twin.state_dict())
    again = parcomp.compile(build(kind, seed=1), parcomp.Plan(shard=1), weights=tmp_path / "out")
    assert_same(state(again), state(twin))
