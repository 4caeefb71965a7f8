"""Plays a schedule's DAG on a cluster: when each task runs, and what computation waits for."""

import itertools

from parcomp.cost.estimate import Interval, Timeline
from parcomp.cost.flow import Run, run
from parcomp.cost.job import Job
from parcomp.cost.replay import ReplayedPrices
from parcomp.cost.tasks import Priced, Prices
from parcomp.ir.schedule import Action, Schedule


def simulate(schedule: Schedule, job: Job, prices: Prices | None = None) -> Timeline:
    """One rank's step, in which every call takes as long as the mean one."""
    prices = prices or (ReplayedPrices(schedule, job) if schedule.replayed else Prices(schedule.program, job))
    priced = [prices.of(task) for task in schedule.tasks]
    # The stages of task i are those from firsts[i] up to firsts[i + 1].
    firsts = list(itertools.accumulate((len(x.stages) for x in priced), initial=0))
    stages = [stage for x in priced for stage in x.stages]
    issued = list(itertools.accumulate((x.host_s for x in priced), initial=0.0))
    earliest = [0.0] * len(stages)
    for index, x in enumerate(priced):
        # Its first kernel waits for the host to reach it, and its last for the host to issue them all.
        computes = schedule.tasks[index].action is Action.COMPUTE
        earliest[firsts[index]] = max(issued[index], issued[index + 1] - x.stages[0].seconds * computes)
    times = run(stages, _followers(schedule, priced, firsts), earliest)

    call_s = max(times.stops, default=0.0)
    exposed, issuing_s, busy_s = _waits(schedule, firsts, times)
    intervals = [
        Interval(times.starts[first], times.stops[after - 1], x.transfers, exposed_s)
        for x, first, after, exposed_s in zip(priced, firsts, firsts[1:], exposed, strict=False)
    ]
    computing = (x for task, x in zip(schedule.tasks, priced, strict=True) if task.action is Action.COMPUTE)
    compute_s = sum(x.stages[0].seconds for x in computing)
    calls, optimizer_s = job.plan.accumulate, prices.optimizer_seconds(max(0.0, call_s - issued[-1]))
    return Timeline(
        intervals=dict(zip(schedule.tasks, intervals, strict=True)),
        call_s=call_s,
        compute_s=compute_s,
        optimizer_s=optimizer_s,
        step_s=calls * call_s + optimizer_s,
        exposed_comm_s=calls * sum(exposed),
        model_flops=sum(x.model_flops for x in priced),
        issuing_s=issuing_s,
        slowdown_s=max(0.0, busy_s - compute_s),
    )


def _followers(schedule: Schedule, priced: list[Priced], firsts: list[int]) -> list[list[int]]:
    """The DAG's edges, each task's stages in turn, and each process group's collectives in issue order."""
    followers: list[list[int]] = [[] for _ in range(firsts[-1])]
    latest: dict[str, int] = {}
    for x, first in zip(priced, firsts, strict=False):
        if len(x.stages) == 1 and not x.transfers:
            continue
        for index, stage in enumerate(x.stages, first):
            if index > first:
                followers[index - 1].append(index)
            if stage.transfer and stage.transfer.group != "host":
                if stage.transfer.group in latest:
                    followers[latest[stage.transfer.group]].append(index)
                latest[stage.transfer.group] = index
    # Tasks hash slowly, and the DAG nearly always holds the very objects that `tasks` does.
    places = {id(task): index for index, task in enumerate(schedule.tasks)}
    if not all(id(task) in places for task in schedule.dag):
        by_value = {task: index for index, task in enumerate(schedule.tasks)}
        places = {id(x): by_value[x] for task, after in schedule.dag.adjacency() for x in (task, *after)}
    for task, after in schedule.dag.adjacency():
        followers[firsts[places[id(task)] + 1] - 1] += [firsts[places[id(x)]] for x in after]
    return followers


def _waits(schedule: Schedule, firsts: list[int], times: Run) -> tuple[list[float], float, float]:
    """The compute stream's time: waiting for each task, waiting for the host, and computing."""
    tasks = schedule.tasks
    owners = [index for index in range(len(tasks)) for _ in range(firsts[index], firsts[index + 1])]
    exposed, issuing_s, busy_s, free = [0.0] * len(tasks), 0.0, 0.0, 0.0

    def blame(stage: int, since: float) -> None:
        """What was waited for may itself have waited: a gather behind a reduction, or for the host."""
        nonlocal issuing_s
        while stage >= 0 and times.stops[stage] > since:
            start, before = times.starts[stage], times.last_awaited[stage]
            exposed[owners[stage]] += times.stops[stage] - max(start, since)
            issuing_s += max(0.0, start - max(since, times.stops[before] if before >= 0 else 0.0))
            stage = before

    for index, task in enumerate(tasks):
        if task.action is not Action.COMPUTE:
            continue
        stage = firsts[index]
        start, before = times.starts[stage], times.last_awaited[stage]
        if start > free:
            blame(before, free)
            issuing_s += start - max(free, times.stops[before] if before >= 0 else 0.0)
        free = times.stops[stage]
        busy_s += free - start
    if times.stops:
        blame(times.stops.index(max(times.stops)), free)
    return exposed, issuing_s, busy_s
