"""The checker refuses a schedule that could stall or race. Each test breaks a real one."""

from dataclasses import replace

import networkx as nx
import pytest

from parcomp.ir.schedule import Action, Phase, ScheduleError, check
from tests.lowering import lower
from tests.training.plain_models import Mlp, build, draw


@pytest.fixture(scope="module")
def sound():
    return lower(build(Mlp), *draw(Mlp, 0))


@pytest.fixture
def schedule(sound):
    return replace(sound, dag=sound.dag.copy())


def layer_tasks(schedule, action, phase):
    layers = schedule.program.storage.layers
    return [t for t in schedule.tasks if (t.action, t.phase) == (action, phase) and t.subject in layers]


def cut(schedule, before, after):
    """Removes every wait of one stream for another."""
    edges = [(a, b) for a, b in schedule.dag.edges if (a.stream, b.stream) == (before, after)]
    assert edges
    schedule.dag.remove_edges_from(edges)


def test_compiled_schedule_passes(schedule):
    check(schedule)
    assert {task.stream for task in schedule.tasks} == {"compute", "gather", "reduce"}


def test_cycle_is_refused(schedule):
    schedule.dag.add_edge(schedule.tasks[-1], schedule.tasks[0])
    with pytest.raises(ScheduleError, match="cycle"):
        check(schedule)


def test_wait_for_a_task_not_yet_issued_is_refused(schedule):
    with pytest.raises(ScheduleError, match="is issued before"):
        check(replace(schedule, tasks=schedule.tasks[::-1]))


@pytest.mark.parametrize(
    ("before", "after"),
    [("gather", "compute"), ("compute", "gather"), ("compute", "reduce"), ("reduce", "compute")],
)
def test_each_kind_of_missing_wait_is_a_race(schedule, before, after):
    cut(schedule, before, after)
    with pytest.raises(ScheduleError, match="races"):
        check(schedule)


def test_gather_into_a_buffer_that_is_still_needed_is_refused(schedule):
    first, second = layer_tasks(schedule, Action.GATHER, Phase.FORWARD)[:2]
    wrong = replace(second, fills=second.fills._replace(turn=first.fills.turn))
    tasks = tuple(wrong if task is second else task for task in schedule.tasks)
    with pytest.raises(ScheduleError, match="does not hold"):
        check(replace(schedule, tasks=tasks, dag=nx.relabel_nodes(schedule.dag, {second: wrong})))


def test_collectives_overlap_the_neighbouring_layer(schedule):
    steps = schedule.program.steps
    computes = {(t.phase, steps[t.subject].layer): t for t in schedule.tasks if t.action is Action.COMPUTE}
    pairs = [
        (t, computes[t.phase, t.subject - 1]) for t in layer_tasks(schedule, Action.GATHER, Phase.FORWARD)[1:]
    ]
    pairs += [
        (t, computes[t.phase, t.subject + 1])
        for t in layer_tasks(schedule, Action.GATHER, Phase.BACKWARD)[1:]
    ]
    pairs += [
        (t, computes[t.phase, t.subject - 1])
        for t in layer_tasks(schedule, Action.REDUCE, Phase.BACKWARD)[:-1]
    ]
    assert len(pairs) >= 6
    for collective, compute in pairs:
        assert not nx.has_path(schedule.dag, collective, compute)
        assert not nx.has_path(schedule.dag, compute, collective)
