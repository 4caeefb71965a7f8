"""Plays a pipeline's rounds on a cluster. The passes of each stage are priced by their own schedule."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from parcomp.cost import network
from parcomp.cost.estimate import Interval, Timeline, Transfer
from parcomp.cost.job import Job
from parcomp.cost.operators import kernel_seconds
from parcomp.cost.simulate import simulate
from parcomp.cost.tasks import Priced, Prices
from parcomp.cost.work import Kernel
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Phase, Schedule, Task
from parcomp.plan.resolution import settled
from parcomp.runtime.buffers import MASTER_DTYPE, layers_in_turn
from parcomp.runtime.rounds import UNDER_WAY, Backward, Pass, messages, rounds


class StageTimes(NamedTuple):
    """Of one microbatch. Pairs are of forward and backward."""

    passes: tuple[float, float]
    gathering_s: float  # what the first forward takes beyond that, for the weights that stay
    timeline: Timeline


class Played(NamedTuple):
    seconds: float
    passes: dict[Pass, Interval]


class _Staying(Prices):
    """Weights that stay gathered cost a later microbatch nothing."""

    def __init__(self, program: Program, job: Job) -> None:
        super().__init__(program, job)
        self._taking_turns = frozenset(layers_in_turn(program.storage, job.plan))

    def of(self, task: Task) -> Priced:
        stays = task.action is Action.GATHER and task.subject not in self._taking_turns
        return super().of(replace(task, action=Action.RELEASE) if stays else task)


def later_microbatch(schedule: Schedule, job: Job) -> Timeline:
    """Any but a call's first, which also gathers the weights that stay."""
    return simulate(schedule, job, _Staying(schedule.program, job))


def stage_times(schedule: Schedule, job: Job) -> StageTimes:
    def forward_s(timeline: Timeline) -> float:
        return max(
            (x.stop for task, x in timeline.intervals.items() if task.phase is Phase.FORWARD), default=0.0
        )

    later, first = later_microbatch(schedule, job), simulate(schedule, job)
    passes = forward_s(later), later.call_s - forward_s(later)
    return StageTimes(passes, max(0.0, forward_s(first) - passes[0]), later)


def play(
    times: Sequence[StageTimes], sizes: Sequence[Sequence[int]], count: int, backward: Backward, job: Job
) -> Played:
    """`sizes` are the bytes that go on, and those that come back, after each stage but the last."""
    pp, interleave = settled(job.plan.pp), job.plan.interleave
    kinds = [(True, backward is Backward.INSIDE), *[(False, True)] * (backward is Backward.AFTERWARDS)]
    wire = [[network.send(n, job).seconds if n else 0.0 for n in edges] for edges in sizes]
    free, ran = [0.0] * pp, {}
    for kind in kinds:
        free = [max(free)] * pp  # The results reach every rank between a call and its backward.
        arrivals: dict[Pass, float] = {}
        under_way = [deque([0.0] * UNDER_WAY, UNDER_WAY) for _ in range(pp)]
        for passes in rounds(pp, interleave, count, *kind):
            for place, own in ((place, own) for place, own in enumerate(passes) if own):
                start = max(free[place], arrivals.pop(own, 0.0))
                stage, is_first = times[own.stage], not (own.backward or own.microbatch)
                free[place] = start + stage.passes[own.backward] + stage.gathering_s * is_first
                ran[own] = Interval(start, free[place])
            # A message moves once both ends have come to it. A rank's exchange ends with its last one.
            sent = messages(passes, len(times))
            ends = dict.fromkeys((x.stage % pp for done in sent for x in (done, done.following)), 0.0)
            for place in ends:
                free[place] = max(free[place], under_way[place][0])
            for done in sent:
                pair = done.stage % pp, done.following.stage % pp
                stop = max(max(free[x], under_way[x][-1]) for x in pair)
                stop += wire[done.backward][done.stage - done.backward]
                ends.update((x, max(ends[x], stop)) for x in pair)
            for place, stop in ends.items():
                under_way[place].append(stop)
            arrivals.update((done.following, ends[done.following.stage % pp]) for done in sent)
    return Played(max(free), ran)


def settling(program: Program, job: Job) -> dict[Task, Interval]:
    """Backward's reductions of what one place holds, from the time at which it is called."""
    if not any(program.reached):
        return {}
    storage, prices, found = program.storage, Prices(program, job), {}
    trained = [index for index, unit in enumerate(storage.units) if unit.trained.size]
    # The gradient was zeroed, and is now read and written to scale it.
    now = kernel_seconds(
        Kernel(3 * MASTER_DTYPE.itemsize * sum(storage.units[x].trained.size for x in trained)), job
    )
    tasks = [Task(Action.REDUCE, Phase.BACKWARD, unit) for unit in reversed(trained)]
    for task in tasks + [Task(Action.SUM_COPIES, Phase.BACKWARD, -1)] * (storage.tp > 1):
        priced = prices.of(task)
        transfers: tuple[Transfer, ...] = priced.transfers
        seconds = sum(stage.seconds for stage in priced.stages)
        if task.action is Action.REDUCE and (holders := len(storage.holders(task.subject))) > 1:
            size = storage.units[task.subject].trained.size // settled(job.plan.shard) * MASTER_DTYPE.itemsize
            tie = network.among_stages(size, holders, job)
            transfers, seconds = (*transfers, *filter(None, [tie.transfer])), seconds + tie.seconds
        found[task] = Interval(now, now + seconds, transfers, seconds)
        now += seconds
    return found
