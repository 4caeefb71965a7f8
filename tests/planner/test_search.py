"""What the planner makes of `auto`, and what it says when nothing fits."""

from dataclasses import replace

import pytest

from parcomp import Plan, PlanError
from parcomp.planner.advice import advise, refusal
from parcomp.planner.search import best, search
from tests.planner.studies import GIB, SIZES, planned, wide

AT_SCALE = Plan(nodes=256, seq_len=4096, global_tokens=2**22)


def test_more_gpus_than_rows_need_tensor_parallelism():
    with pytest.raises(PlanError, match=r"not a multiple of 8388608.* With tp=2 there are 1024 data ranks"):
        best(wide(AT_SCALE), AT_SCALE)
    asked = replace(AT_SCALE, tp="auto", shard=32)
    found = search(wide(asked), asked)
    assert {outcome.plan.tp for outcome in found} == {2, 4, 8}
    for plan in (outcome.plan for outcome in found):
        assert plan.batch * plan.accumulate * plan.seq_len * 2048 // plan.tp == 2**22


def test_the_best_plan_is_no_slower_than_any_that_fixes_its_degree():
    asked = Plan(nodes=4, memory="16GiB", **SIZES)
    found = search(wide(asked), asked)
    speeds = [outcome.tokens_per_s_per_gpu for outcome in found if outcome.fits]
    assert len(speeds) > 2 and speeds == sorted(speeds, reverse=True)
    for shard in (1, 2, 4, 8, 16, 32):
        fixed = planned(nodes=4, memory="16GiB", shard=shard)
        assert not fixed.fits or fixed.tokens_per_s_per_gpu <= speeds[0]
    assert not planned(nodes=4, memory="16GiB", shard=1).fits
    assert best(wide(asked), found[0].plan).timeline.step_s == found[0].timeline.step_s


def test_collectives_are_hierarchical_only_where_that_is_faster():
    assert planned(nodes=4).plan.collectives == "flat"
    far = {"nodes": 64, "shard": 512, "batch": 1}
    assert planned(**far).plan.collectives == "hierarchical"
    assert planned(**far).timeline.step_s < planned(**far, collectives="flat").timeline.step_s


def test_layers_stay_gathered_only_where_computation_waits_for_them():
    assert planned().plan.keep_gathered == 0
    short = {"nodes": 8, "shard": 64, "batch": 1, "seq_len": 512}
    kept, regathered = planned(**short), planned(**short, keep_gathered=0)
    assert kept.plan.keep_gathered > 0 and kept.timeline.step_s < regathered.timeline.step_s
    assert kept.placed.memory.peak > regathered.placed.memory.peak


def test_one_gradient_buffer_is_the_last_resort():
    lean = {"recompute": "full", "offload": "none"}
    least = planned(**lean, gradient_buffers=2).placed.memory.peak
    assert planned(**lean, memory=least).plan.gradient_buffers == 2
    tight = planned(**lean, memory=least - GIB // 4)
    assert tight.fits and tight.plan.gradient_buffers == 1


@pytest.mark.parametrize(
    ("fields", "first"),
    [
        ({"recompute": "none", "memory": "14GiB"}, {"recompute": "auto"}),
        ({"shard": 1, "memory": "20GiB"}, {"shard": 2}),
        ({"batch": 64}, {"batch": 32, "accumulate": 2}),
    ],
)
def test_a_plan_that_does_not_fit_gets_the_smallest_change_that_does(fields, first):
    asked = Plan(**{"shard": 8, **SIZES} | fields)
    study = wide(asked)
    outcome = best(study, asked)
    advice = advise(study, asked, outcome)
    assert not outcome.fits and advice[0].change == first
    for change in (x.change for x in advice):
        assert best(wide(changed := replace(asked, **change)), changed).fits
    assert f"{outcome.placed.excess[0] / GIB:.1f} GiB over its memory" in str(refusal(study, asked, outcome))


def test_advice_on_a_plan_that_fits_is_faster():
    asked = Plan(shard=8, recompute="full", **SIZES)
    outcome = best(wide(asked), asked)
    (advice,) = advise(wide(asked), asked, outcome)
    assert advice.change == {"recompute": "auto"} and advice.outcome.timeline.step_s < outcome.timeline.step_s


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shard": 64}, r"shard=64 does not divide the world size, 8.* or set nodes=8\."),
        ({"keep_gathered": 7}, "keep_gathered=7 is more layers than the model has"),
        ({"nodes": 3, "shard": 12, "collectives": "hierarchical"}, "does not tile nodes of 8 ranks"),
    ],
)
def test_an_impossible_plan_is_refused(fields, message):
    with pytest.raises(PlanError, match=message):
        planned(**fields)
