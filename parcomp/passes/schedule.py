"""Orders computation and communication as a DAG of tasks on streams.

The order of collectives follows from the storage alone, so ranks whose calls differ cannot hang each other.
Each call fits its steps between them: a step runs at the turn of the furthest unit that has been read so far.
A unit that is read after its turn (a tied embedding, a layer called out of order) gets memory of its own.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import networkx as nx
from torch.fx import Node

from parcomp.ir.exchanges import is_collective
from parcomp.ir.launch import Launch, launches
from parcomp.ir.program import Program, Segment
from parcomp.ir.schedule import Access, Action, Phase, Schedule, Task, check
from parcomp.ir.statements import calls_in
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime.buffers import layers_in_turn
from parcomp.runtime.storage import Storage

FORWARD, BACKWARD = Phase


def itinerary(
    storage: Storage, plan: Plan, of_stage: Sequence[int] | None = None
) -> Iterator[tuple[Action, Phase, int]]:
    """The collectives of every call in order, and between them each unit's turn to COMPUTE.

    Turn -1 is for what precedes every weight. Each gather is issued `prefetch` turns ahead of its use.
    A pipeline's stage has only its own units, and reduces none: that waits for all of a call's microbatches.
    """
    units, ahead = range(len(storage.units)) if of_stage is None else of_stage, settled(plan.prefetch)
    yield from ((Action.GATHER, FORWARD, unit) for unit in units[: ahead - 1])
    for position, turn in enumerate((-1, *units), ahead - 1):
        if position < len(units):
            yield Action.GATHER, FORWARD, units[position]
        yield Action.COMPUTE, FORWARD, turn
    layers = [unit for unit in reversed(layers_in_turn(storage, plan)) if unit in units]
    following = dict(zip(layers, layers[ahead:], strict=False))
    yield from ((Action.GATHER, BACKWARD, unit) for unit in layers[:ahead])
    for turn in (*reversed(units), -1):
        if turn in following:
            yield Action.GATHER, BACKWARD, following[turn]
        yield Action.COMPUTE, BACKWARD, turn
        if turn >= 0 and storage.units[turn].trained.size and of_stage is None:
            yield Action.REDUCE, BACKWARD, turn


def schedule(program: Program, plan: Plan) -> Schedule:
    result = unchecked_schedule(program, plan)
    check(result)
    return result


def unchecked_schedule(program: Program, plan: Plan) -> Schedule:
    """For pricing a candidate, which will never run."""
    tasks = ordered_tasks(program, plan)
    return Schedule(program, tuple(tasks), _dependencies(tasks))


def ordered_tasks(program: Program, plan: Plan, whole_steps: bool = False) -> list[Task]:
    """With `whole_steps`, none is cut at its exchanges, which is enough to follow memory."""
    tasks = list(_tasks(program, plan, whole_steps))
    if program.units is None:  # A stage's next microbatch reads them again.
        tasks = _release_after_last_use(tasks)
    return list(_with_host_copies(tasks, program, plan.offload_horizon))


def _tasks(program: Program, plan: Plan, whole_steps: bool) -> Iterator[Task]:
    steps_at: dict[int, list[int]] = defaultdict(list)
    late: set[int] = set()  # the units that are read after their turn
    reach = -1  # the furthest unit that has been read
    for index, step in enumerate(program.steps):
        reach = max((reach, *step.units))
        steps_at[reach].append(index)
        late.update(unit for unit in step.units if unit < reach)
    storage, is_stage = program.storage, program.units is not None
    turns = {unit: i % (settled(plan.prefetch) + 1) for i, unit in enumerate(layers_in_turn(storage, plan))}
    # Without sharding a gradient is written where it stays, and needs no shared buffer.
    trained = [unit for unit in storage.layers if storage.units[unit].trained.size and plan.shard != 1]
    trained = [] if is_stage else trained
    gradient_turns = {unit: i % settled(plan.gradient_buffers) for i, unit in enumerate(trained)}

    def weights(unit: int) -> Access:
        return Access("weights", unit, None if unit in late else turns.get(unit))

    def gradient(unit: int) -> Access:
        return Access("gradients", unit, None if unit in late else gradient_turns.get(unit))

    @functools.cache
    def calls_of(segment: Segment, phase: Phase) -> list[Launch]:
        return launches(segment, calls_in(segment, phase))

    @functools.cache
    def units_read(segment: Segment, phase: Phase) -> list[int]:
        return segment.units_read(calls_in(segment, phase))

    claimed: set[int] = set()
    reducing: list[int] = []

    def claim(units: list[int]) -> Iterator[Task]:
        """No more gradients are in flight than there are buffers, also where they have their own memory."""
        for unit in (unit for unit in units if unit not in claimed):
            count = max(0, len(reducing) + 1 - settled(plan.gradient_buffers))
            yield Task(Action.CLAIM, BACKWARD, unit, fills=gradient(unit), frees=tuple(reducing[:count]))
            del reducing[:count]
        claimed.update(units)

    for action, phase, unit in itinerary(storage, plan, program.units):
        if phase is BACKWARD and not any(program.reached):
            return
        if action is Action.GATHER:
            # Other ranks may need a late layer again, so it is gathered though this one still holds it.
            into = weights(unit) if phase is FORWARD else Access("weights", unit, turns[unit])
            yield Task(action, phase, unit, fills=into)
        elif action is Action.REDUCE:
            yield from claim([unit])
            yield Task(action, phase, unit, writes=(gradient(unit),))
            reducing.append(unit)
        else:
            for index in steps_at[unit] if phase is FORWARD else reversed(steps_at[unit]):
                step = program.steps[index]
                if phase is BACKWARD and not step.segment.gradients:
                    continue
                written = [step.units[p] for p in step.segment.units_written] if phase is BACKWARD else []
                yield from claim(written)
                reads = tuple(weights(step.units[p]) for p in units_read(step.segment, phase))
                calls, writes = calls_of(step.segment, phase), tuple(map(gradient, written))
                task = Task(action, phase, index, reads=reads, writes=writes, calls=range(len(calls)))
                yield from [task] if whole_steps else _parts(task, calls)
    if storage.tp > 1 and not is_stage and any(x and slot.has_copies for _, x, slot in storage.slots()):
        yield Task(Action.SUM_COPIES, BACKWARD, -1, frees=tuple(reducing))


def _parts(step: Task, calls: list[Launch]) -> Iterator[Task]:
    """A step as stretches of computation, which end wherever a collective starts or is waited for."""
    numbers, start = itertools.count(), 0
    part_of: dict[Node, int] = {}
    awaits: tuple[int, ...] = ()
    for index, launch in enumerate(calls):
        starts = is_collective(launch.node)
        if starts or launch.awaited:
            yield replace(step, part=next(numbers), calls=range(start, index + (not starts)), awaits=awaits)
            if starts:
                part = part_of[launch.node] = next(numbers)
                yield Task(
                    Action.EXCHANGE, step.phase, step.subject, part=part, calls=range(index, index + 1)
                )
            start, awaits = index + 1, tuple(part_of[x] for x in launch.awaited)
    yield replace(step, part=next(numbers), calls=range(start, len(calls)), awaits=awaits)


def _release_after_last_use(tasks: list[Task]) -> list[Task]:
    last = {
        access: task
        for task in tasks
        for access in (*task.reads, task.fills)
        if access is not None and access.pool == "weights" and access.turn is None
    }
    releases = defaultdict(list)
    for access, task in last.items():
        releases[task].append(Task(Action.RELEASE, task.phase, access.unit, writes=(access,)))
    return [x for task in tasks for x in (task, *releases[task])]


def _with_host_copies(tasks: list[Task], program: Program, horizon: int) -> Iterator[Task]:
    """A step's offloaded values are on the device only while it or one of the next `horizon` - 1 runs."""
    copying: list[int] = []
    away: list[int] = []

    def values(step: int) -> Access:
        return Access("offloaded", step, None)

    for task, following in itertools.zip_longest(tasks, tasks[1:]):
        step = task.subject
        if task.action is Action.COMPUTE and task.phase is BACKWARD and not task.part:
            while away and away[-1] + horizon > step:
                yield Task(Action.RELOAD, BACKWARD, away[-1], fills=values(away.pop()))
            if program.steps[step].segment.offloaded:
                task = replace(task, reads=(*task.reads, values(step)))
        yield task
        if task.phase is BACKWARD:
            continue
        is_done = task.action is Action.COMPUTE and not (following and following.part)
        if is_done and program.steps[step].segment.offloaded:
            yield Task(Action.OFFLOAD, FORWARD, step, fills=values(step))
            copying.append(step)
        is_last = following is None or following.phase is BACKWARD
        while copying and (is_last or (is_done and copying[0] + horizon <= step + 1)):
            away.append(copying.pop(0))
            yield Task(Action.DROP, FORWARD, away[-1], writes=(values(away[-1]),))


def _dependencies(tasks: list[Task]) -> "nx.DiGraph[Task]":
    found: list[tuple[Task, Task, str]] = []
    latest: dict[str, Task] = {}
    filler: dict[Access, Task] = {}
    last_user: dict[object, Task] = {}
    reductions: dict[int, Task] = {}
    exchanges: dict[int, Task] = {}  # of the present step
    for task in tasks:
        edges = [(latest.get("compute"), "issue"), (latest.get(task.stream), "stream")]
        edges += [(filler[access], "data") for access in (*task.reads, *task.writes)]
        edges += [(exchanges[part], "data") for part in task.awaits]
        edges += [(reductions[unit], "reuse" if task.fills else "data") for unit in task.frees]
        if task.action is Action.EXCHANGE:
            exchanges[task.part] = task
        elif task.action is Action.REDUCE:
            edges.append((last_user[task.writes[0].buffer], "data"))
            reductions[task.subject] = task
        elif task.action is Action.GATHER and task.fills is not None:
            edges.append((last_user.get(task.fills.buffer), "reuse"))
        found += [(before, task, reason) for before, reason in edges if before is not None]
        latest[task.stream] = task
        if task.fills is not None:
            filler[task.fills] = task
        last_user |= {access.buffer: task for access in (*task.reads, *task.writes, task.fills) if access}
    dag: nx.DiGraph[Task] = nx.DiGraph()
    dag.add_nodes_from(tasks)
    dag.add_edges_from((before, task, {"reason": reason}) for before, task, reason in found)
    return dag
