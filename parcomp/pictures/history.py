"""One priced call over time: what each stream does, and how much memory is in use."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from parcomp.cost.estimate import Estimate, Interval, Transfer
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Phase, Task
from parcomp.pictures.words import amount
from parcomp.plan.resolution import settled
from parcomp.printable import printable

STREAMS = ("compute", "exchange", "gather", "reduce", "host")

_OF_UNITS = (Action.GATHER, Action.RELEASE, Action.CLAIM, Action.REDUCE)


@dataclass(frozen=True)
class Bar:
    stream: str
    phase: Phase
    name: str
    interval: Interval


def streams(estimate: Estimate) -> tuple[str, ...]:
    """A pipeline's picture has a lane for the passes of each place in it."""
    pp = settled(estimate.job.plan.pp)
    return STREAMS if pp == 1 else (*(f"compute {place}" for place in range(pp)), "reduce")


def bars(estimate: Estimate) -> list[Bar]:
    """The tasks that take time, in the order in which they are issued."""
    program, timeline, pp = estimate.schedule.program, estimate.timeline, settled(estimate.job.plan.pp)
    found = [
        Bar(f"compute {stage % pp}", list(Phase)[backward], f"{microbatch} in stage {stage}", interval)
        for (backward, microbatch, stage), interval in timeline.passes.items()
    ]
    timed = timeline.settling if found else {x: timeline.intervals[x] for x in estimate.schedule.tasks}
    found += [
        Bar("reduce" if pp > 1 else x.stream, x.phase, _name(x, at, program), at) for x, at in timed.items()
    ]
    return [bar for bar in found if bar.interval.stop > bar.interval.start]


def memory_levels(estimate: Estimate) -> Iterator[tuple[float, Mapping[str, int]]]:
    """Bytes by category, from each time on. Of several at one instant, all are given.

    Memory is allocated on the compute stream, so another stream's task takes it when it is issued.
    """
    if estimate.job.in_flight:
        yield from _levels_of_passes(estimate)
        return
    now = 0.0
    for task in estimate.schedule.tasks:
        interval = estimate.timeline.intervals[task]
        if task in estimate.memory.during:
            yield interval.start if task.stream == "compute" else now, estimate.memory.during[task]
        now = interval.stop if task.stream == "compute" else now


def _levels_of_passes(estimate: Estimate) -> Iterator[tuple[float, Mapping[str, int]]]:
    """The peak's, with the activations in proportion to the passes that await their backward."""
    job, peak = estimate.job, estimate.memory.at_peak
    assert job.in_flight is not None
    own = [
        (x, at)
        for x, at in estimate.timeline.passes.items()
        if x.stage % settled(job.plan.pp) == job.in_flight.place
    ]
    counts = list(itertools.accumulate(-1 if x.backward else 1 for x, _ in own))
    for (x, at), count in zip(own, counts, strict=True):
        yield (
            at.stop if x.backward else at.start,
            dict(peak) | {"activations": peak["activations"] * count // max(counts)},
        )


def describe(transfer: Transfer) -> str:
    what = f"{transfer.operation} of {amount(transfer.bytes)}"
    if transfer.group == "host":
        return what
    where = f"across {transfer.nodes} nodes" if transfer.nodes > 1 else "inside a node"
    return f"{what} over {transfer.ranks} {transfer.group} ranks, {where}"


def _name(task: Task, interval: Interval, program: Program) -> str:
    if task.action is Action.SUM_COPIES:
        return "sum copies"
    if task.action in _OF_UNITS:
        return printable(f"{task.action.value} {program.storage.units[task.subject].name}")
    step = program.steps[task.subject]
    subject = step.segment.name if step.layer is None else program.storage.units[step.layer].name
    verb = task.phase.value if task.action is Action.COMPUTE else task.action.value
    if task.action is Action.EXCHANGE and interval.transfers:
        verb = interval.transfers[0].operation
    return printable(f"{verb} {subject}")
