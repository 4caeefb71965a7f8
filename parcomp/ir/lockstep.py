"""Checks the schedules of all of a job's ranks against each other: no collective can wait for ever.

Each collective is taken to hold its ranks until all of them have come to it. That is how gloo runs them, and
streams that let the host go on can only stall less.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from parcomp.ir.digests import described, with_experts
from parcomp.ir.exchanges import communicates, group_of
from parcomp.ir.launch import launches
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Schedule, ScheduleError, Task, check
from parcomp.ir.statements import calls_in
from parcomp.runtime.storage import Storage


class Meeting(NamedTuple):
    group: str
    ranks: Sequence[int]
    what: str


def check_together(schedules: Sequence[Schedule], shard: int) -> None:
    """`schedules` are those of one call on each rank, in the order of the ranks."""
    for schedule in {id(x): x for x in schedules}.values():
        check(schedule)
    play(meetings(x.program, x.tasks, rank, len(schedules), shard) for rank, x in enumerate(schedules))


def play(ranks: Iterable[Iterable[Meeting]]) -> None:
    queues = [deque(own) for own in ranks]

    def is_ready(meeting: Meeting) -> bool:
        return all(queues[rank] and queues[rank][0] == meeting for rank in meeting.ranks)

    while waiting := [(rank, queue[0]) for rank, queue in enumerate(queues) if queue]:
        ready = dict.fromkeys(meeting for _, meeting in waiting if is_ready(meeting))
        if not ready:
            places = (f"rank {rank} for its {x.group} ranks in {x.what}" for rank, x in waiting)
            raise ScheduleError("ranks would wait for ever: " + "; ".join(places))
        for rank in (rank for meeting in ready for rank in meeting.ranks):
            queues[rank].popleft()


def meetings(program: Program, tasks: Iterable[Task], rank: int, world: int, shard: int) -> Iterator[Meeting]:
    """In a pipeline, `world` is the number of ranks at one place."""
    tp = program.storage.tp
    shapes = {"tp": (tp, 1), "cp": (program.cp, tp), "shard": (shard, tp)}
    shapes["replicas"] = world // (shard * tp), shard * tp
    ep, holding = program.storage.ep, math.lcm(shard, program.storage.ep) * tp
    shapes |= {"ep": (ep, tp), "expert shard": (holding // (ep * tp), ep * tp)}
    shapes["expert replicas"] = world // holding, holding

    def meeting(group: str, what: str) -> Meeting:
        size, stride = shapes[group]
        first = rank - rank // stride % size * stride
        return Meeting(group, range(first, first + size * stride, stride), what)

    for task in tasks:
        yield from (meeting(group, str(task)) for group in _of_experts(task, program.storage))
        yield from (meeting(group, str(task)) for group in _OF_WEIGHTS.get(task.action, ()))
        if task.action in (Action.COMPUTE, Action.EXCHANGE):
            segment = program.steps[task.subject].segment
            calls = launches(segment, calls_in(segment, task.phase))[task.calls.start : task.calls.stop]
            for node in filter(communicates, (x.node for x in calls)):
                if group_of(node) == "ep":
                    yield meeting("ep", with_experts(node, program.steps[task.subject]))
                else:
                    yield meeting(group_of(node) or "", described(node, segment, program.symbols))


def _of_experts(task: Task, storage: Storage) -> tuple[str, ...]:
    """The groups in which a unit's experts are gathered or reduced, before the rest of it."""
    if task.action is Action.GATHER:
        unit = storage.units[task.subject]
        return ("expert shard",) * bool(unit.trained.experts or unit.frozen.experts)
    has_experts = task.action is Action.REDUCE and storage.units[task.subject].trained.experts
    return ("expert shard", "expert replicas") if has_experts else ()


_OF_WEIGHTS = {Action.GATHER: ("shard",), Action.REDUCE: ("shard", "replicas"), Action.SUM_COPIES: ("tp",)}
