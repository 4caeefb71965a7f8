"""The memory planner's choices, by the cost model's account."""

import itertools

import pytest

from parcomp.ir.graph import val
from parcomp.ir.program import Placement
from parcomp.ir.schedule import Action, check
from parcomp.passes.place import Changes, Policy, by_policy, keys
from parcomp.placement.options import Kind, Offloading, _Search, options
from tests.planner.studies import GIB, LAYERS, planned, wide


def layers(outcome):
    return [step.segment for step in outcome.placed.program.steps if step.layer is not None]


def peak(outcome):
    return outcome.placed.memory.peak


def budgets(count=5):
    """From just enough to recompute everything, to nearly enough to recompute nothing."""
    least, most = peak(planned(recompute="full", offload="none")), peak(planned())
    return [least + (most - least) * i // count for i in range(count)]


def test_nothing_changes_where_there_is_room():
    outcome = planned()
    assert outcome.fits and outcome.placed.recipe == () and not outcome.placed.schedule.offloads


@pytest.mark.parametrize("offload", ["none", "auto"])
def test_less_memory_is_met_with_more_time(offload):
    outcomes = [planned(memory=n, offload=offload) for n in budgets()]
    for outcome, budget in zip(outcomes, budgets(), strict=True):
        assert outcome.fits and peak(outcome) <= budget
        assert len(set(layers(outcome))) <= 4
        check(outcome.placed.schedule)
    times = [outcome.timeline.step_s for outcome in outcomes]
    assert times[1:] == sorted(times[1:], reverse=True) and times[-1] < times[0]


def test_choosing_by_value_beats_choosing_by_layer():
    for count in range(2, LAYERS):
        by_layer = planned(recompute=count, offload="none")
        by_value = planned(memory=peak(by_layer), offload="none")
        assert by_value.fits and by_value.timeline.step_s < by_layer.timeline.step_s


def test_no_mixture_of_placements_beats_the_frontier():
    """Every subset of a layer's large values is tried, and lies on or above the frontier's lower hull."""
    outcome = planned()
    found = wide(outcome.plan)._derive(outcome.plan)
    segment, job = found.program.steps[1].segment, outcome.job
    kind = Kind(Policy.CHEAP, Offloading.NEVER, (0,))
    frontier, search, named = options(segment, kind, job), _Search(segment, kind, job), keys(segment)
    kept = [x for x, placement in by_policy(segment, Policy.CHEAP).items() if placement is Placement.KEEP]
    large = [named[x] for x in kept if job.bytes(val(x)) > GIB // 16]
    assert len(large) >= 7 and len(frontier) >= 4
    rotated = [key for key in large if "split_rotary" in key[0]]
    groups = [rotated, *([key] for key in large if key not in rotated)]
    for picks in itertools.product([False, True], repeat=len(groups)):
        other = search._option(Changes(frozenset(itertools.chain(*itertools.compress(groups, picks)))))
        mixtures = (
            fast.seconds
            + (lean.seconds - fast.seconds) * max(0, fast.kept - other.kept) / (fast.kept - lean.kept)
            for fast, lean in itertools.combinations(frontier, 2)
            if lean.kept <= other.kept
        )
        assert min(mixtures) <= other.seconds * 1.005


def test_a_faster_host_link_takes_more_of_the_load():
    budget = budgets()[2]
    slow, fast = (planned(memory=budget, cluster=name) for name in ("p4d", "p5en"))
    assert fast.placed.memory.host_peak > slow.placed.memory.host_peak > 0
    assert fast.timeline.step_s < planned(memory=budget, cluster="p5en", offload="none").timeline.step_s


def test_the_host_budget_limits_what_is_offloaded():
    free = planned(memory=budgets()[2], cluster="p5en")
    limit = free.placed.memory.host_peak // 2
    limited = planned(memory=budgets()[2], cluster="p5en", host_memory=limit)
    assert limited.fits and 0 < limited.placed.memory.host_peak <= limit


def test_auto_does_not_offload_what_the_plan_refuses_to_recompute_if_that_would_stall():
    assert not planned(recompute="none", memory=budgets()[1]).fits
    assert planned(recompute="none", memory=budgets()[3], offload="activations").fits


@pytest.mark.parametrize("horizon", [1, 2, 4])
def test_no_more_steps_than_the_horizon_have_offloaded_values_on_the_device(horizon):
    schedule = planned(recompute="full", offload="activations", offload_horizon=horizon).placed.schedule
    present, most = set(), 0
    for task in schedule.tasks:
        offloads = task.action is Action.COMPUTE and schedule.program.steps[task.subject].segment.offloaded
        if task.action is Action.RELOAD or offloads:
            present.add(task.subject)
        most = max(most, len(present))
        if task.action is Action.DROP or (offloads and task.phase == "backward"):
            present.remove(task.subject)
    assert most == min(horizon, LAYERS + 1 - horizon) and not present


def test_the_budget_covers_the_optimizer_and_every_live_call():
    usual = planned(recompute="full", offload="none").placed.memory
    leaner = planned(recompute="full", offload="none", optimizer_bytes=0).placed.memory
    assert usual.peak - leaner.peak == 2 * usual.at_peak["parameters"]
    two = planned(recompute="full", offload="none", live_calls=2).placed.memory
    assert two.peak > usual.peak + LAYERS * 4 * 4096 * 4096 * 2
    on_host = planned(recompute="full", offload="optimizer").placed.memory
    assert on_host.host["optimizer"] == usual.at_peak["optimizer"] and on_host.at_peak["optimizer"] == 0
    assert usual.at_peak["parameters"] <= on_host.host["gradients"] < 2 * usual.at_peak["parameters"]


def test_asking_for_offload_sends_each_input_away_and_recomputes_no_more_than_it_must():
    outcome = planned(offload="activations")
    assert all(layer.offloaded == [layer.inputs[0]] for layer in layers(outcome)[:-1])
    assert (
        peak(outcome) < peak(planned()) and outcome.timeline.compute_s < 1.01 * planned().timeline.compute_s
    )
