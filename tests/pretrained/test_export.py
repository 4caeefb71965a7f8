"""The options of an export, and what a failure at any moment leaves behind."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import parcomp
from parcomp import CheckpointError
from parcomp.pretrained import offline, serving
from parcomp.pretrained.deferred import blank
from tests.models import tiny, tiny_config, with_lora
from tests.oracle import weights
from tests.pretrained.files import assert_same, contents, found, on_first_rank, saved, state, stored
from tests.ranks import on_ranks
from tests.training.plain_models import ConvNet, Mlp, build


def export(model, folder, **options):
    values, description = model.state_dict(), json.loads(json.dumps(offline.describe(model)))
    offline.export(folder, {k: blank(x) for k, x in values.items()}, values.get, **description, **options)
    return folder


def loaded(folder):
    """In transformers' order of preference."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in places.items()}


@pytest.mark.parametrize(
    "make",
    [lambda: tiny("mixtral"), lambda: tiny("gpt2"), lambda: with_lora(tiny(), modules_to_save=["lm_head"])],
    ids=["experts", "tied", "adapter"],
)
def test_offline_export_is_what_the_library_writes(tmp_path, make):
    model = make()
    ours, theirs = export(model, tmp_path / "ours"), saved(model, tmp_path / "theirs")
    assert_same(stored(ours), stored(theirs))
    for path in theirs.glob("*.json"):
        got, want = (json.loads(x.read_text()) for x in (ours / path.name, path))
        for each in (got, want):
            each["target_modules"] = sorted(each.get("target_modules", ()))
            each["base_model_name_or_path"] = each.get("base_model_name_or_path") or None
        assert got == want


def test_offline_export_of_an_adapter_keeps_a_head_that_was_simply_unfrozen(tmp_path):
    model = with_lora(tiny())
    head = model.get_output_embeddings().requires_grad_().weight
    assert torch.equal(stored(export(model, tmp_path))["base_model.model.lm_head.weight"], head)


@pytest.mark.slow
@on_ranks(2)
def test_dtypes_layouts_and_ties_that_the_config_does_not_state(tmp_path):
    twin, model = (tiny("mixtral", layers=1, tie_word_embeddings=True) for _ in range(2))
    for each in (twin, model):
        each.lm_head.weight = torch.nn.Parameter(each.lm_head.weight.detach() * 2)
        each.model.norm.weight = each.model.layers[0].input_layernorm.weight
        each.model.embed_tokens.requires_grad_(False).bfloat16().float()
    parcomp.compile(model, parcomp.Plan(shard=2, precision="bf16"))
    before = model.config.to_dict()
    model.save_pretrained(tmp_path)
    assert stored(tmp_path)["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert_same(state(AutoModelForCausalLM.from_pretrained(tmp_path)), state(twin))
    dist.barrier()

    first = dist.get_rank() == 0
    model.save_pretrained(str(tmp_path), dtype="bf16", save_original_format=False, is_main_process=first)
    want = {name: x.bfloat16() for name, x in twin.state_dict().items()}
    assert_same(stored(tmp_path), want)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), want)
    assert model.config.to_dict() == before


@on_ranks(2)
def test_a_failure_is_raised_on_every_rank_and_changes_no_file(tmp_path):
    model = parcomp.compile(build(ConvNet), parcomp.Plan(shard=2))
    model.save_pretrained(tmp_path, max_shard_size=100)
    on_first_rank((tmp_path / "tokenizer.json").write_text, "{}")
    before, last = contents(tmp_path), list(model.parameters())[-1]
    last.data.fill_(1e6)

    def fails(message, folder=tmp_path, kind=CheckpointError, **options):
        with pytest.raises(kind, match=message):
            model.save_pretrained(folder, **{"max_shard_size": 100} | options)
        assert contents(tmp_path) == before

    fails("beyond the range of float16", dtype=torch.float16)
    fails("beyond the range of float16", tmp_path / "new", dtype=torch.float16)
    fails("dtype=torch.int8", dtype=torch.int8)
    fails("is no size", max_shard_size="large")
    fails("cannot honour push_to_hub", push_to_hub=True)
    fails("selected_adapters", selected_adapters=["default"])
    fails("cannot write", tmp_path / "tokenizer.json")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        fails("No space left")
    broken = mock.Mock(side_effect=MemoryError) if dist.get_rank() else serving._inside
    with mock.patch.object(serving, "_inside", broken):
        fails(None, kind=(CheckpointError, MemoryError))

    on_first_rank(fails, "rank 1 did not call save_pretrained", timeout=0.2)

    model.save_pretrained(tmp_path, dtype=torch.bfloat16)
    assert set(contents(tmp_path)) == {"tokenizer.json", "model.safetensors"}
    kinds = {name: x.dtype for name, x in stored(tmp_path).items()}
    assert kinds == dict.fromkeys(weights(model), torch.bfloat16) | {
        k: x.dtype for k, x in model.named_buffers()
    }


def moments_of(model, folder, links=True, **options):
    """Exports, and returns copies of the folder as a crash before each change to it would leave it."""
    moments = []

    def watched(function):
        def call(*args, **kwargs):
            moments.append(shutil.copytree(folder, folder.with_name(str(len(moments)))))
            return function(*args, **kwargs)

        return call

    with (
        mock.patch.multiple(Path, replace=watched(Path.replace), unlink=watched(Path.unlink)),
        mock.patch("os.link", watched(os.link) if links else mock.Mock(side_effect=PermissionError)),
    ):
        export(model, folder, **options)
    return moments


@pytest.mark.parametrize(
    ("earlier", "later"), [("1GB", "1GB"), ("15KB", "15KB"), ("1GB", "15KB"), ("15KB", "1GB")]
)
def test_a_config_that_differs_changes_in_one_step_with_the_weights(tmp_path, earlier, later):
    old, new = (tiny(seed=n, layers=1, hidden=16, rms_norm_eps=10.0**-n) for n in (1, 2))
    folder, is_new = export(old, tmp_path / "out", max_shard_size=earlier), []
    assert (folder / "model.safetensors").exists() == (earlier == "1GB")
    moments = moments_of(new, folder, max_shard_size=later)
    for moment in (*moments, folder):
        read = AutoModelForCausalLM.from_pretrained(moment)
        is_new.append(read.config.rms_norm_eps == new.config.rms_norm_eps)
        for got in read.state_dict(), found(read, moment):
            assert_same(got, (new if is_new[-1] else old).state_dict())
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    clean = contents(export(new, tmp_path / "clean", max_shard_size=later))
    assert (
        contents(folder) == clean == contents(export(new, moments[is_new.index(True)], max_shard_size=later))
    )


def test_an_adapter_is_never_beside_the_config_of_another(tmp_path):
    old, new = with_lora(tiny(layers=1)), with_lora(tiny(layers=1))
    new.peft_config["default"].lora_alpha *= 2
    torch.nn.init.normal_(next(p for p in new.parameters() if p.requires_grad))
    names, folder = ("adapter_config.json", "adapter_model.safetensors"), export(old, tmp_path / "out")
    before, moments = contents(folder), moments_of(new, folder)
    pairs = [tuple(map(files.get, names)) for files in (before, *map(contents, (*moments, folder)))]
    assert {pair for pair in pairs if pair[0]} == {pairs[0], pairs[-1]} and not set(pairs[0]) & set(pairs[-1])
    assert sorted(contents(folder)) == sorted(names)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("earlier", "later"), [(2000, 2000), (2000, 500), (2000, "1GB"), ("1GB", 2000)])
def test_a_crash_at_any_moment_leaves_one_export_or_the_other(tmp_path, earlier, later, links):
    old, new = build(Mlp, seed=0), build(Mlp, seed=1)
    folder = export(old, tmp_path / "out", max_shard_size=earlier)
    assert (len(list(folder.iterdir())) > 2) == (earlier != "1GB")
    moments = moments_of(new, folder, links, max_shard_size=later)
    is_new = []
    for moment in (*moments, folder):
        got = loaded(moment)
        is_new.append(torch.equal(got["head.weight"], new.head.weight))
        assert_same(got, (new if is_new[-1] else old).state_dict())
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    clean = contents(export(new, tmp_path / "clean", max_shard_size=later))
    assert contents(folder) == clean
    assert contents(export(new, moments[len(moments) // 2], max_shard_size=later)) == clean


@on_ranks(2)
def test_a_method_of_the_users_own_stays():
    class Saves(Mlp):
        def save_pretrained(self):
            return "mine"

    assert parcomp.compile(Saves()).save_pretrained() == "mine"


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_offline_export_of_a_subclass_states_the_dtype_that_it_wrote(tmp_path, dtype):
    class Mine(type(tiny())):
        pass

    model = Mine(tiny_config(layers=1, dtype="bfloat16"))  # whose fp32 masters that config would round
    loaded = AutoModelForCausalLM.from_pretrained(export(model, tmp_path, dtype=dtype))
    assert_same(loaded.state_dict(), model.to(dtype).state_dict())
