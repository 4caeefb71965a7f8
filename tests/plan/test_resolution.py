import itertools
import re
from dataclasses import replace

import pytest

from parcomp.errors import PlanError
from parcomp.plan import Plan, resolve


def on_cpus(world=4, layers=None, **fields):
    return resolve(Plan(**fields), world=world, on_gpu=False, layers=layers)


UNPLANNED = {"collectives": "flat", "keep_gathered": 0, "prefetch": 1, "gradient_buffers": 2}


def test_auto_values_are_settled_except_recompute_and_offload():
    assert on_cpus() == Plan(shard=4, precision="fp32", kernels="triton", **UNPLANNED)


def test_given_values_are_kept():
    given = {
        "shard": 2,
        "batch": 3,
        "recompute": 1,
        "precision": "bf16",
        "reduce": "bf16",
        "kernels": "torch",
    }
    assert on_cpus(**given) == Plan(**given, **UNPLANNED)


def test_auto_precision_is_bf16_on_gpus_that_have_it():
    assert resolve(Plan(), world=1, on_gpu=True).precision == "bf16"
    assert resolve(Plan(), world=1, on_gpu=True, supports_bf16=False).precision == "fp32"


@pytest.mark.parametrize("field", ["precision", "reduce"])
def test_bf16_is_refused_on_a_gpu_without_it(field):
    with pytest.raises(PlanError, match=f"Use {field}='fp32'"):
        resolve(Plan(**{field: "bf16"}), world=1, on_gpu=True, supports_bf16=False)


@pytest.mark.parametrize("shard", [4, 12])
def test_shard_that_does_not_divide_the_world_lists_those_that_do(shard):
    with pytest.raises(PlanError, match="shard=1, 2, 3 or 6"):
        on_cpus(world=6, shard=shard)


def test_recompute_count_is_bounded_by_the_layers():
    assert on_cpus(layers=2, recompute=2).recompute == 2
    assert on_cpus(layers=None, recompute=3).recompute == 3
    with pytest.raises(PlanError, match="from 0 to 2"):
        on_cpus(layers=2, recompute=3)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (6, 1)),
        ({"batch": 2}, (2, 3)),
        ({"accumulate": 2}, (3, 2)),
        ({"batch": 3, "accumulate": 2}, (3, 2)),
    ],
)
def test_batch_and_accumulate_follow_from_global_tokens(given, expected):
    plan = on_cpus(global_tokens=240, seq_len=10, **given)
    assert (plan.batch, plan.accumulate) == expected


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"global_tokens": 250, "seq_len": 10}, "global_tokens=240 or 280."),
        ({"global_tokens": 240, "seq_len": 10, "batch": 4}, "global_tokens=160 or 320."),
        ({"global_tokens": 30, "seq_len": 10}, "global_tokens=40."),
        ({"global_tokens": 320, "seq_len": 10, "batch": 2, "accumulate": 2}, "global_tokens=160,"),
        ({"global_tokens": 240}, "Set seq_len"),
    ],
)
def test_inexact_global_tokens_is_refused_with_the_nearest_values(given, remedy):
    with pytest.raises(PlanError, match=re.escape(remedy)):
        on_cpus(**given)


def test_global_tokens_is_exact_and_stable_or_every_suggestion_is():
    for world, batch, accumulate, tokens in itertools.product([1, 3], [None, 1, 2], [1, 2], range(1, 100)):
        plan = Plan(global_tokens=tokens, seq_len=4, batch=batch, accumulate=accumulate)
        try:
            resolve(plan, world=world, on_gpu=False)
            working = [tokens]
        except PlanError as error:
            counts, _, wider = str(error).partition("Use ")[2].partition("With tp=")
            working = [int(n) for n in re.findall(r"\d+", counts)]
            if wider:
                resolve(replace(plan, tp=int(wider.split()[0])), world=world, on_gpu=False)
        assert working
        for count in working:
            resolved = resolve(replace(plan, global_tokens=count), world=world, on_gpu=False)
            assert resolved.batch * resolved.accumulate * 4 * world == count
            assert resolve(resolved, world=world, on_gpu=False) == resolved


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ep": 3}, "ep=3 does not divide the world size, 4. Use ep=1, 2 or 4"),
        ({"ep": 4, "tp": 2}, "ep=4 times tp=2 does not divide the world size, 4. Use ep=1 or 2"),
        ({"ep": "auto"}, "ep='auto' is chosen by the sizes of a call"),
        ({"ep": 2, "kernels": "torch"}, "ep=2 needs parcomp's kernels"),
        ({"ep": 2, "pp": 2}, "ep=2 does not run in a pipeline"),
    ],
)
def test_an_ep_that_cannot_be_is_refused(fields, message):
    with pytest.raises(PlanError, match=message):
        on_cpus(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pp": 3}, "pp=3 does not divide the world size, 8. Use pp=1, 2, 4 or 8"),
        ({"pp": "auto"}, "pp='auto' is chosen by the sizes of a call"),
        ({"pp": 2, "shard": 8}, "shard=8 does not divide the world size over pp=2, 4.* multiple of 16 ranks"),
        ({"microbatches": 4}, "microbatches=4 is for a pipeline, and pp=1"),
        ({"interleave": 2}, "interleave=2 is for a pipeline, and pp=1"),
        ({"pp": 2, "batch": 3, "microbatches": 4}, "microbatches=4 is more than the 3 rows"),
        ({"pp": 4, "interleave": 2}, "interleave=2 is more stages than the model has layers, 6"),
    ],
)
def test_a_pipeline_that_cannot_be_is_refused(fields, message):
    with pytest.raises(PlanError, match=message):
        resolve(Plan(**fields), world=8, on_gpu=False, layers=6)


def test_pp_takes_its_ranks_from_the_data_ranks():
    plan = resolve(Plan(pp=2, tp=2, seq_len=16, global_tokens=1024), world=8, on_gpu=False, layers=6)
    assert (plan.shard, plan.batch, plan.microbatches, plan.keep_gathered) == (2, 32, 8, 6)
    assert resolve(plan, world=8, on_gpu=False, layers=6) == plan


def test_tp_takes_its_ranks_from_the_data_ranks():
    plan = resolve(Plan(tp=2, seq_len=16, global_tokens=256), world=8, on_gpu=False)
    assert (plan.shard, plan.batch) == (4, 4)


def test_cp_takes_its_ranks_from_the_data_ranks_and_leaves_them_to_shard():
    plan = resolve(Plan(tp=2, cp=2, seq_len=16, global_tokens=256), world=8, on_gpu=False)
    assert (plan.shard, plan.batch) == (4, 8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"cp": 3},
            r"cp=3 does not divide the world size, 8\. Use cp=1, 2, 4 or 8, or start a multiple of 3",
        ),
        ({"cp": 8, "tp": 2}, r"cp=8 times tp=2 does not divide the world size, 8\. Use cp=1, 2 or 4,"),
        ({"cp": "auto"}, "cp='auto' is chosen by the sizes of a call"),
        ({"seq_len": 16, "global_tokens": 32}, "With cp=4 there are 2 data ranks, which works"),
    ],
)
def test_an_impossible_cp_is_refused_with_those_that_work(fields, message):
    with pytest.raises(PlanError, match=message):
        resolve(Plan(**fields), world=8, on_gpu=False, heads=2)


def test_tp_stays_inside_a_node_of_gpus():
    assert resolve(Plan(tp=8), world=32, on_gpu=True, node=8).shard == 4
    with pytest.raises(PlanError, match=r"tp=16 .* would cross nodes\. Use tp=1, 2 or 4\."):
        resolve(Plan(tp=16), world=32, on_gpu=True, node=8, heads=6)
