"""The check passes a sound compilation, and names what is wrong with an unsound one."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parcomp import ParcompError, Plan
from parcomp.cli.models import resolve_model
from parcomp.verify import judge, rank
from parcomp.verify.check import LocalRanks, make_job
from parcomp.verify.rank import Findings, account, examine
from parcomp.verify.verdict import verdicts
from tests.verify.factories import MARKUP


def job_for(name, ranks=2, may_shrink=True, **plan):
    notes = []
    name = name if "-" in name else f"tests.verify.factories:{name}"
    source = resolve_model(name, notes.append)
    job, _ = make_job(source, Plan(**{"shard": 2} | plan), LocalRanks(ranks, 0), may_shrink, notes.append)
    return job, "\n".join(notes)


@pytest.mark.parametrize(
    "plan", [{}, {"precision": "bf16"}, {"reduce": "bf16"}, {"shard": 1, "accumulate": 8}]
)
def test_a_sound_model_with_dropout_and_unseeded_weights_passes(ranks, plan):
    job, notes = job_for("sound", **plan)
    (verdict,) = verdicts(job, ranks.run(2, examine, job))
    assert verdict.ok and verdict.compared == 7
    assert "set Chain.dropout, Dropout.p to 0" in notes and "first unused" in notes
    assert len(job.cases["example"][1]) == (2 if "accumulate" in plan else 1)


def test_a_wrong_gradient_is_named_nearest_the_loss_first(ranks):
    job, _ = job_for("wrong_on_ranks")
    (verdict,) = verdicts(job, ranks.run(2, examine, job))
    names = [difference.gap.name for difference in verdict.differences]
    assert names[0] == f"{MARKUP}.weight"
    assert set(names[1:]) == {"first.1.weight", "first.1.bias", "first.0.weight"}


def examine_with_nan_on_rank_1(job):
    full = rank.full

    def spoilt(gradient):
        return full(gradient) * (torch.nan if dist.get_rank() == 1 and gradient.shape == (5,) else 1)

    with mock.patch.object(rank, "full", spoilt):
        return examine(job)


def test_nan_on_one_replica_alone_fails(ranks):
    job, _ = job_for("sound", shard=1)
    (verdict,) = verdicts(job, ranks.run(2, examine_with_nan_on_rank_1, job))
    assert [(found.gap.name, found.ranks) for found in verdict.differences] == [("head.bias", [1])]


def test_gradients_too_exact_for_bf16_fail():
    job, _ = job_for("sound", precision="bf16")
    reference = job.references["example"]
    gaps = [judge.measure(n, g, g, reference.allowances.get(n)) for n, g in reference.gradients.items()]
    (verdict,) = verdicts(job, [Findings({"example": gaps}, [], [])])
    assert not verdict.ok and "too exact" in verdict.fault


def test_a_large_model_and_its_plan_are_scaled_down_openly():
    job, notes = job_for("llama2-70b", recompute=73, batch=2, seq_len=16)
    assert (job.plan.recompute, job.source.config.num_hidden_layers) == (1, 2)
    for said in (
        "Shrunk from 68,976,648,192",
        "num_hidden_layers 80 -> 2",
        "recompute=73 of 80",
        "2 x 15 tokens",
    ):
        assert said in notes
    (ours,), (theirs,) = job.cases["padded"]
    assert (ours["input_ids"].shape, theirs["input_ids"].shape) == ((2, 15), (2, 13))
    assert not ours["attention_mask"].all() and "num_items_in_batch" in ours
    assert (job.values["model.norm.weight"] - 1).abs().mean() > 0.05


@pytest.mark.parametrize(("precision", "chosen"), [("fp32", 2), ("bf16", 8)])
def test_experts_are_routed_only_in_fp32(precision, chosen):
    job, notes = job_for("mixtral-8x7b", ranks=1, shard=1, precision=precision, seq_len=5)
    assert job.source.config.num_experts_per_tok == chosen
    assert ("every expert" in notes) == (precision == "bf16")


def test_a_bf16_model_has_an_fp32_reference():
    job, _ = job_for("in_bf16")
    assert {x.dtype for x in job.values.values() if x.is_floating_point()} == {torch.float32}


def test_data_ranks_get_different_data_from_one_example():
    (ours,), (theirs,) = job_for("sound")[0].cases["example"]
    assert not torch.equal(ours[0], theirs[0])


def test_a_check_that_rounding_makes_blind_says_so():
    assert "Check it in fp32 too" in job_for("ill_conditioned", precision="bf16")[1]
    assert "Check it in fp32 too" not in job_for("sound", precision="bf16")[1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("noisy", {}, "random with its dropout off"),
        ("not_finite", {}, "not finite"),
        ("frozen", {}, "nothing to compare"),
        ("misfed", {}, "the unmodified model fails with RuntimeError"),
        ("on_meta", {}, "unused has no values"),
        ("no_example", {}, r"cannot make inputs for Chain.*\(model, example\)"),
        ("no_model", {}, "returned a str"),
        ("raising", {}, "raised KeyError: 'no such size'"),
        ("absent", {}, "has no function 'absent'"),
        ("llama2-7b", {"recompute": 33}, "from 0 to 32"),
        ("llama3-405b", {"may_shrink": False}, "GiB of memory"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_ranks_start(name, options, message):
    with pytest.raises(ParcompError, match=message):
        job_for(name, **options)


def test_the_account_of_tensor_parallelism_is_read_from_the_leading_comment():
    header = "# Generated.\n#   not this\n# Tensor parallelism:\n#   q: column\n#     why\n#\n#   nor this\n"
    assert account(header + "\nimport torch\n", "Tensor") == ["q: column", "  why"]
    assert account("# Generated.\n\n" + header, "Tensor") == []
