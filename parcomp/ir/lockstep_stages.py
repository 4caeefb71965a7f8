"""Checks a pipeline's ranks against each other: every send has its receive, and nothing waits for ever.

A send is taken to hold its rank until the receiver has come to it, and a round's go one after another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parcomp.ir.lockstep import Meeting, meetings, play
from parcomp.ir.schedule import Action, Phase, ScheduleError, Task, check
from parcomp.ir.sizes import size
from parcomp.ir.stages import Staged, local_types
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime.buffers import layers_in_turn
from parcomp.runtime.rounds import Backward, Pass, messages, rounds


class StagedCall(NamedTuple):
    """One rank's."""

    staged: Staged
    microbatches: int
    slots: int  # for which it gathers weights


def check_stages(calls: Sequence[StagedCall], plan: Plan) -> None:
    """`calls` are in the order of the ranks."""
    for schedule in {id(x): x for call in calls for x in call.staged.schedules.values()}.values():
        check(schedule)
    width = len(calls) // settled(plan.pp)
    play(
        [*_passes(call, rank, width, plan), *_settling(call, rank, width, plan)]
        for rank, call in enumerate(calls)
    )


def _passes(call: StagedCall, rank: int, width: int, plan: Plan) -> Iterator[Meeting]:
    staged, pp, place = call.staged, settled(plan.pp), rank // width
    stages, backward = pp * plan.interleave, staged.batches.backward(staged.program)
    taking_turns = layers_in_turn(staged.program.storage, plan)
    gathered: set[int] = set()
    arrived: set[Pass] = set()
    for kind in ((True, backward is Backward.INSIDE), *[(False, True)] * (backward is Backward.AFTERWARDS)):
        for passes in rounds(pp, plan.interleave, call.slots, *kind):
            if own := passes[place]:
                is_real, schedule = own.microbatch < call.microbatches, staged.schedules[own.stage]
                if is_real and own.stage != (stages - 1 if own.backward else 0) and own not in arrived:
                    raise ScheduleError(f"rank {rank} runs {own} before its message has come")
                tasks = [
                    task
                    for task in schedule.tasks
                    if task.phase is list(Phase)[own.backward]
                    if (task.subject not in gathered if task.action is Action.GATHER else is_real)
                ]
                gathered.update(x.subject for x in tasks if x.action is Action.GATHER)
                gathered.difference_update(taking_turns)
                yield from meetings(schedule.program, tasks, rank, width, settled(plan.shard))
            for done in (x for x in messages(passes, stages) if x.microbatch < call.microbatches):
                ends = tuple(rank % width + x.stage % pp * width for x in (done, done.following))
                if rank in ends:
                    arrived.add(done.following)
                    yield Meeting("pp", ends, f"the results of {done}: {_carried(staged, done)}")
        if kind[0]:
            yield Meeting("pp", range(rank % width, pp * width, width), "the call's results")


def _carried(staged: Staged, done: Pass) -> str:
    types, symbols = local_types(staged.program), staged.program.symbols
    values = staged.back[done.stage - 1] if done.backward else staged.onward[done.stage]
    shapes = (
        [n if isinstance(n := size(x), int) else symbols.source(n) for x in types[v].shape] for v in values
    )
    return ", ".join(f"{types[value].dtype}{shape}" for value, shape in zip(values, shapes, strict=True))


def _settling(call: StagedCall, rank: int, width: int, plan: Plan) -> Iterator[Meeting]:
    program, storage = call.staged.program, call.staged.program.storage
    if not any(program.reached):
        return
    trained = [index for index, unit in enumerate(storage.units) if unit.trained.size]
    tasks = [Task(Action.REDUCE, Phase.BACKWARD, unit) for unit in reversed(trained)]
    tasks.append(Task(Action.SUM_COPIES, Phase.BACKWARD, -1))
    yield from meetings(program, tasks, rank, width, settled(plan.shard))
    for unit in trained:
        yield Meeting(
            "pp", tuple(rank % width + x * width for x in storage.holders(unit)), f"the tie of unit {unit}"
        )
