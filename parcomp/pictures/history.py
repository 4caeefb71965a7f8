"""One priced call over time: what each stream does, and how much memory is in use."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from parcomp.cost.estimate import Estimate, Interval, Transfer
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Task
from parcomp.pictures.words import amount, printable

STREAMS = ("compute", "exchange", "gather", "reduce", "host")

_OF_UNITS = (Action.GATHER, Action.RELEASE, Action.CLAIM, Action.REDUCE)


@dataclass(frozen=True)
class Bar:
    task: Task
    name: str
    interval: Interval


def bars(estimate: Estimate) -> list[Bar]:
    """The tasks that take time, in the order in which they are issued."""
    program, intervals = estimate.schedule.program, estimate.timeline.intervals
    timed = ((task, intervals[task]) for task in estimate.schedule.tasks)
    return [Bar(task, _name(task, x, program), x) for task, x in timed if x.stop > x.start]


def memory_levels(estimate: Estimate) -> Iterator[tuple[float, Mapping[str, int]]]:
    """Bytes by category, from each time on. Of several at one instant, all are given.

    Memory is allocated on the compute stream, so another stream's task takes it when it is issued.
    """
    now = 0.0
    for task in estimate.schedule.tasks:
        interval = estimate.timeline.intervals[task]
        if task in estimate.memory.during:
            yield interval.start if task.stream == "compute" else now, estimate.memory.during[task]
        now = interval.stop if task.stream == "compute" else now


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
