"""A step's collectives and host copies, grouped over equal layers."""

from collections import defaultdict
from typing import NamedTuple

from parcomp.cost.estimate import Transfer
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Task
from parcomp.planner.outcome import Outcome
from parcomp.report.data import Collective
from parcomp.report.naming import unit_name
from parcomp.runtime.buffers import layers_in_turn


class _Kind(NamedTuple):
    transfer: Transfer
    phase: str
    subject: str


def collectives(outcome: Outcome) -> tuple[Collective, ...]:
    """In the order in which the first of each is issued."""
    program, calls, timeline = outcome.placed.program, outcome.plan.accumulate, outcome.timeline
    staying = set(range(len(program.storage.units))) - set(layers_in_turn(program.storage, outcome.plan))
    waits: dict[_Kind, list[float]] = defaultdict(list)
    for task, interval in (*timeline.intervals.items(), *timeline.settling.items()):
        if not interval.transfers:
            continue
        subject, total = _subject(program, task), sum(x.alone_s for x in interval.transfers)
        # Nothing runs beside a collective inside a kernel. The others share their task's wait.
        share = 1.0 if task.action is Action.COMPUTE else interval.exposed_s / (total or 1.0)
        is_once = task in timeline.settling or (task.action is Action.GATHER and task.subject in staying)
        for transfer in interval.transfers:
            waits[_Kind(transfer, task.phase.value, subject)] += [share * transfer.alone_s] * (
                1 if is_once else timeline.microbatches
            )
    for backward, times, transfer in timeline.messages:  # The wait for these is part of the bubble.
        kind = ("backward", "gradients") if backward else ("forward", "activations")
        waits[_Kind(transfer, *kind)] += [0.0] * times
    return tuple(
        Collective(
            operation=transfer.operation,
            group=transfer.group,
            phase=phase,
            subject=subject,
            count=calls * len(exposed),
            bytes=transfer.bytes,
            ranks=transfer.ranks,
            nodes=transfer.nodes,
            crosses_nodes=transfer.nodes > 1,
            each_s=transfer.alone_s,
            exposed_s=calls * sum(exposed),
        )
        for (transfer, phase, subject), exposed in waits.items()
    )


def _subject(program: Program, task: Task) -> str:
    if task.action is Action.SUM_COPIES:
        return "replicated weights"
    if task.action in (Action.GATHER, Action.REDUCE):
        return unit_name(program.storage.units[task.subject])
    step = program.steps[task.subject]
    return step.segment.name if step.layer is None else unit_name(program.storage.units[step.layer])
