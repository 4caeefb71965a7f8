"""Whole models under kernels="te", on the stand-in, and what works or is refused without the library."""

import importlib.util
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.cost.allocations import effects
from parcomp.ir.schedule import Phase
from parcomp.kernels.te import library
from parcomp.report.build import report_on
from parcomp.report.inquiry import inquire
from tests.models import on_meta, packed, padded, tiny, tokens, with_lora
from tests.oracle import Trial, compare, gradients, norm, one_batch
from tests.ranks import on_ranks
from tests.te import stand_in
from tests.training.test_dropout import seeded_steps

GEMMS = {"linear", "linear_input_grad", "linear_weight_grad"}
ATTENTION = {"attention", "attention_backward"}
CASES = {
    "llama": ({"recompute": 1}, GEMMS | ATTENTION | {"rms_norm", "linear_gated"}),
    "gpt2": ({"reduce": "bf16"}, GEMMS | ATTENTION | {"layer_norm", "layer_norm_backward"}),
    "gemma2": ({}, GEMMS | {"rms_norm"}),
    "mistral": ({"recompute": "full", "offload": "activations"}, GEMMS | ATTENTION),
    "qwen3": ({"tp": 2}, GEMMS | ATTENTION | {"rms_norm"}),
    "qwen2": ({"cp": 2}, GEMMS | ATTENTION | {"rms_norm"}),
}


def in_te(code):
    return set(re.findall(r"kernels\.te\.(\w+)\(", code))


def check_family(family):
    plan, operators = CASES[family]
    trial = Trial(tiny(family), precision="bf16", kernels="te", **plan)
    trial.check_in_bf16(one_batch(tokens))
    assert in_te(trial.model.generated_code) >= operators
    return trial


def check_masks(trial):
    trial.check_in_bf16(one_batch(padded, where="holes"))
    trial.check_in_bf16(one_batch(packed))


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gpt2",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma2", "mistral", "qwen3", "qwen2")),
    ],
)
@on_ranks(2)
def test_gradients_match(family):
    with stand_in.installed() as calls:
        trial = check_family(family)
        calls.clear()
        one_batch(tokens)(trial.model, trial.rank)
        assert calls["general_gemm"] >= 24 and calls["rmsnorm_fwd"] + calls["layernorm_fwd"] >= 5
        assert calls["fused_attn_bwd"] == 2 * (family != "gemma2")


@pytest.mark.slow
@on_ranks(1)
def test_masked_batches_match():
    with stand_in.installed():
        check_masks(check_family("llama"))


@pytest.mark.slow
@on_ranks(1)
def test_in_fp32_only_norms_go_to_it():
    with stand_in.installed():
        trial = Trial(with_lora(tiny()), kernels="te")
        trial.train(one_batch(tokens), one_batch(tokens, seed=1))
    assert in_te(trial.model.generated_code) >= {"rms_norm", "rms_norm_backward"}
    assert not in_te(trial.model.generated_code) & (GEMMS | ATTENTION)


def check_fp8():
    """It is as near bf16's gradients as parcomp's own fp8 is."""
    found = {}
    for kernels, precision in (("te", "fp8"), ("triton", "fp8"), ("triton", "bf16")):
        model = parcomp.compile(tiny(layers=1), parcomp.Plan(precision=precision, kernels=kernels))
        model(**tokens(0, rows=4, length=32)).loss.backward()
        found[kernels, precision] = gradients(model)
        assert (in_te(model.generated_code) >= {f"fp8_{name}" for name in GEMMS}) == (kernels == "te")
    want, own = found["triton", "bf16"], found["triton", "fp8"]
    compare("gradients", found["te", "fp8"], want, {x: 1.5 * norm(own[x] - want[x]) for x in want})


@pytest.mark.slow
@on_ranks(1)
def test_fp8_is_as_accurate_as_parcomps_own():
    with stand_in.installed() as calls:
        check_fp8()
    assert calls["Float8TensorStorage"] >= 2 * 3 * 4


def check_recomputation_replays_dropout():
    plans = (parcomp.Plan(precision="bf16", kernels="te", recompute=x) for x in ("none", "full"))
    models = (parcomp.compile(tiny(attention_dropout=0.3, layers=1), plan) for plan in plans)
    (losses, want), (_, got) = (seeded_steps(model, 1) for model in models)
    assert losses[0] != losses[1]
    # Sums in another order move a gradient by a few last places; other masks, by far more.
    compare("gradients", got, want, {name: 4 * 2**-8 * norm(x) for name, x in want.items()})


@pytest.mark.slow
@on_ranks(1)
def test_recomputation_replays_its_dropout():
    with stand_in.installed() as calls:
        check_recomputation_replays_dropout()
    assert calls["fused_attn_bwd"] == 1 + 4  # with the check


def attention_scratch(outcome):
    calls = (x for part in outcome.placed.program.segments for x in effects(part, Phase.FORWARD, outcome.job))
    return next(x.scratch for x in calls if x.launch.kernel == "attention")


def test_code_and_prices_need_no_library_and_auto_never_picks_it():
    def asked(**plan):
        return inquire(model, parcomp.Plan(batch=1, seq_len=16, shard=8, recompute="none", **plan))

    model = on_meta(layers=1)
    with stand_in.absent():
        inquiry = asked(kernels="te")
        code, report = inquiry.code(), report_on(inquiry, inquiry.outcome)
    # The final norm's fp32 gradient, the head and rotary have no kernel there.
    assert in_te(code) == GEMMS | ATTENTION | {"rms_norm"} and "kernels.rms_norm_backward(" in code
    assert report.plan.kernels == "te" and report.fits
    with stand_in.installed():
        automatic = asked()
        assert automatic.outcome.plan.kernels == "triton" and not in_te(automatic.code())
    # The copies of q, k and v: 16 tokens of 4 + 2 + 2 heads of 16, in bf16.
    assert attention_scratch(inquiry.outcome) - attention_scratch(automatic.outcome) == 16 * 8 * 16 * 2


@on_ranks(2)
def test_every_rank_says_how_to_install_it_if_one_lacks_it():
    model = tiny()
    before = dict(model.named_parameters())
    with stand_in.absent() if dist.get_rank() else stand_in.installed():
        message = r"which is not installed\. Install it with: pip install .*transformer_engine\[pytorch\]"
        with pytest.raises(parcomp.PlanError, match=message):
            parcomp.compile(model, parcomp.Plan(kernels="te"))
    assert "forward" not in vars(model) and all(x is before[name] for name, x in model.named_parameters())


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine") is not None, reason="it is installed")
def test_a_real_absence_is_told_from_a_broken_install():
    with pytest.raises(parcomp.PlanError, match="which is not installed"):
        library.load()


@pytest.mark.parametrize("version", ["1.13.0", "2.2.0", "2.15.0", "2.22.0.dev0+1a2b", "3.16.0", "unknown"])
def test_other_releases_are_refused(version):
    with stand_in.installed(version), pytest.raises(parcomp.PlanError, match=r"2\.16 to 2\.21, and found"):
        library.load()


@pytest.mark.parametrize("version", ["2.16.0", "2.21.3+5f3c2b1"])
def test_supported_releases_load(version):
    with stand_in.installed(version):
        assert library.load().version == version


def test_a_broken_install_gives_its_cause():
    broken = stand_in.installed(lacking="transformer_engine_torch")
    cause = r"fails to load \(ModuleNotFoundError: .*transformer_engine_torch.* pip install"
    with broken, pytest.raises(parcomp.PlanError, match=cause):
        library.load()


def test_it_needs_a_gpu():
    real = mock.patch.object(library, "DEVICE_TYPE", "cuda")
    with stand_in.installed(), real, pytest.raises(parcomp.PlanError, match="needs a GPU"):
        library.require(torch.device("cpu"))
