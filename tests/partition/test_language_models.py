"""Language models under tensor parallelism train as they do in one process, in every awkward shape."""

import pytest
import torch
import torch.distributed as dist

import parcomp
from tests.models import VOCAB, on_meta, packed, padded, ragged, tiny, tokens, with_lora, with_prompt
from tests.oracle import (
    Trial,
    accumulate,
    compare,
    compare_gradients,
    compare_in_bf16,
    one_batch,
    two_live_calls,
    weights,
)
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT, seeded_steps
from tests.training.watching import from_every_rank, traces

# As the documented loop calls, so that `compile`'s trace serves it.
EXAMPLE = tokens(0) | {"num_items_in_batch": 1.0}


def check_copies_are_identical(model, optimizer, name):
    """Ranks that hold the same boxes of a parameter hold the same bits, and so does its optimizer state."""
    parameter = model.get_parameter(name)
    assert any(from_every_rank(bool(parameter.ownership.copies))), f"{name} has no copies to compare"
    for tensor in (parameter, parameter.grad, optimizer.state[parameter]["exp_avg_sq"]):
        whole = parcomp.full(tensor)
        assert all(torch.equal(box.within(tensor.local), whole[box.slices]) for box in tensor.ownership.boxes)


@on_ranks(2)
def test_q_norm_gets_the_summed_gradient_and_its_copies_stay_identical():
    trial = Trial(tiny("qwen3"), example=EXAMPLE, shard=1, tp=2)
    with traces() as traced:  # odd and even lengths alike
        optimizer = trial.train(*(one_batch(ragged, seed, length=8 + seed) for seed in range(5)))
    assert traced.call_count == 0
    for name in ("model.layers.0.self_attn.q_norm.weight", "model.norm.weight"):
        check_copies_are_identical(trial.model, optimizer, name)
    trial.check(
        lambda model, _: model(**with_prompt(tokens(0), [11] * 3), num_items_in_batch=1.0).loss.backward()
    )


@on_ranks(4)
def test_tied_model_from_meta_has_one_head_and_the_weights_of_any_plan():
    model = parcomp.compile(on_meta(tie_word_embeddings=True), parcomp.Plan(shard=4), seed=3)
    expected, twin = weights(model), tiny(tie_word_embeddings=True)
    twin.load_state_dict(expected, strict=False)
    trial = Trial(on_meta(tie_word_embeddings=True), twin=twin, example=EXAMPLE, seed=3, shard=2, tp=2)
    compare("weights", weights(trial.model), expected, dict.fromkeys(expected, 0))
    optimizer = trial.train(*(one_batch(ragged, seed) for seed in range(3)))
    assert trial.model.lm_head.weight is trial.model.model.embed_tokens.weight
    assert len(optimizer.state) == len(expected)
    assert trial.model.lm_head.weight.shape == (VOCAB, 64)
    assert sum(from_every_rank(trial.model.lm_head.weight.local.numel())) == VOCAB * 64


@on_ranks(4)
def test_replicas_accumulate_with_and_without_sync():
    trial = Trial(tiny("qwen2"), example=EXAMPLE, shard=1, tp=2, recompute="full")

    def batches(rank):
        return [ragged(rank), ragged(rank + 3), ragged(rank + 6)]

    optimizer = trial.train(accumulate(batches, defer=True), accumulate(batches))
    check_copies_are_identical(trial.model, optimizer, "model.layers.1.input_layernorm.weight")
    trial.check(two_live_calls(lambda rank: batches(rank)[:2]), one_batch(ragged))


@on_ranks(4)
def test_one_global_batch_gives_the_same_loss_norm_and_count_under_either_plan():
    batch, seen = with_prompt(tokens(1, rows=8), [0, 9, 3, 1, 7, 7, 2, 5]), []
    for plan in (parcomp.Plan(shard=4), parcomp.Plan(shard=2, tp=2)):
        model = parcomp.compile(tiny(), plan, example=EXAMPLE)
        own = {name: x.chunk(model.data_size)[model.data_rank] for name, x in batch.items()}
        items = model.num_items([own])
        loss = model(**own, num_items_in_batch=items).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        mean = torch.stack(from_every_rank(loss.detach())).mean()
        seen.append({"loss": mean, "norm": norm, "count": items * model.data_size})
    compare("the plans", *seen)
    assert seen[1]["count"] == (batch["labels"][:, 1:] != -100).sum()


AWKWARD = {
    "one KV head": (2, "llama", {"num_key_value_heads": 1}, "model.layers.0.self_attn.k_proj.weight"),
    "nothing divides": (
        *(3, "llama", {"intermediate_size": 101, "attention_bias": True, "mlp_bias": True}),
        "model.layers.1.self_attn.v_proj.bias",
    ),
    "groups that do not divide": (
        2,
        "mistral",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden": 72},
        None,
    ),
    "a KV head shared inside a fused weight": (4, "phi3", {}, "model.layers.0.self_attn.qkv_proj.weight"),
    "uneven heads in a fused, transposed weight": (3, "gpt2", {}, "transformer.h.0.attn.c_proj.bias"),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_shapes(ranks, case):
    ranks.run(AWKWARD[case][0], train_awkward, case)


def train_awkward(case):
    tp, family, options, copied = AWKWARD[case]
    trial = Trial(tiny(family, **options), example=EXAMPLE, tp=tp)
    optimizer = trial.train(one_batch(ragged), one_batch(ragged, 1, length=14))
    layer = trial.model.generated_code.split("def layer_forward")[1].split("def ")[0]
    assert (layer.count("tp.all_gather"), layer.count("tp.reduce_scatter"), layer.count("tp.all_reduce")) == (
        2,
        2,
        0,
    )
    if copied:
        check_copies_are_identical(trial.model, optimizer, copied)


@on_ranks(2)
def test_every_kind_of_call():
    trial = Trial(tiny(layers=1).eval(), tp=2)  # as from_pretrained leaves it
    assert trial.model.lm_head.weight.ownership.boxes[0].sizes == (64 - dist.get_rank(), 64)

    def logits(model, rank):
        with torch.no_grad():
            return model(input_ids=ragged(rank)["input_ids"]).logits

    def through_logits(model, rank):
        output = model(**ragged(rank))
        (output.loss + output.logits.square().mean()).backward()
        return output.loss, output.logits

    trial.run(logits)
    trial.check(through_logits)
    for model in trial.models:
        model.train()
    trial.check(one_batch(padded, where="left"))
    trial.check(one_batch(packed))
    for rows, length in ((1, 3), (1, 5), (2, 2)):  # fewer tokens than two for each rank, and just enough
        trial.check(one_batch(tokens, rows=rows, length=length))
    with pytest.raises(RuntimeError, match=r"a token is outside \[0, 127\)"):
        trial.model(**tokens(0) | {"input_ids": torch.full((3, 11), VOCAB)})


@on_ranks(4)
def test_dropout_is_replayed_shared_by_a_group_and_different_between_data_ranks():
    seen = []
    for recompute in ("none", "full"):
        plan = parcomp.Plan(shard=2, tp=2, recompute=recompute)
        model = parcomp.compile(tiny("gpt2", layers=1, **GPT2_DROPOUT), plan)
        seen.append(seeded_steps(model, dist.get_rank()))
        # On the embeddings, the heads and both residuals: all of them split.
        assert model.generated_code.count("= draw(own=True)") == 4
    compare("losses", *({"loss": losses} for losses, _ in seen))
    compare_gradients(*(grads for _, grads in seen))
    losses = from_every_rank(seen[0][0])
    assert torch.equal(losses[0], losses[1]) and torch.equal(losses[2], losses[3])
    assert len(torch.cat(losses).unique()) == 4


@on_ranks(2)
def test_bf16_on_a_left_padded_batch():
    trial = Trial(tiny("gemma3_text"), tp=2, precision="bf16")
    trial.check_in_bf16(one_batch(padded, where="left"))


def check_left_padding_changes_no_real_token():
    """In bf16. Each row alone is the unpadded run, and the unmodified model in bf16 says how near is near."""
    trial, batch = Trial(tiny(), tp=2, precision="bf16"), padded(0, "left")
    trial.check_in_bf16(one_batch(padded, where="left"))
    ids, real = batch["input_ids"], batch["attention_mask"].bool()

    def row_by_row(model):
        return torch.cat([model(row[kept][None]).logits[0] for row, kept in zip(ids, real, strict=True)])

    rounded = tiny()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    with torch.no_grad():
        logits = trial.model(ids, batch["attention_mask"]).logits.cpu()
        got, want, yardstick = (
            {"logits": x.float()} for x in (logits[real], *map(row_by_row, (tiny(), rounded)))
        )
    assert logits.isfinite().all()
    compare_in_bf16(got, want, yardstick)


@pytest.mark.slow
@on_ranks(2)
def test_left_padding_changes_no_real_token():
    check_left_padding_changes_no_real_token()


@on_ranks(2)
def test_plain_operators():
    Trial(tiny(layers=1), example=EXAMPLE, tp=2, kernels="torch").check(one_batch(ragged))


@on_ranks(2)
def test_lora_splits_the_frozen_weights():
    trial = Trial(with_lora(tiny()), example=EXAMPLE, tp=2)
    trial.check(one_batch(ragged))
    frozen = trial.model.get_parameter("base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight")
    assert frozen.local.numel() == frozen.numel() // 2
