"""Orders computation and communication as a DAG of tasks on streams.

The order of collectives follows from the storage alone, so ranks whose calls differ cannot hang each other.
Each call fits its steps between them: a step runs at the turn of the furthest unit that has been read so far.
A unit that is read after its turn (a tied embedding, a layer called out of order) gets memory of its own.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import networkx as nx
from torch.fx import Node

from parcomp.ir.exchanges import is_collective
from parcomp.ir.launch import Launch, launches
from parcomp.ir.program import Program, Segment, Step
from parcomp.ir.schedule import Access, Action, Phase, Schedule, Task, check
from parcomp.runtime.storage import Storage

FORWARD, BACKWARD = Phase


def itinerary(storage: Storage) -> Iterator[tuple[Action, Phase, int]]:
    """The collectives of every call in order, and between them each unit's turn to COMPUTE.

    Turn -1 is for what precedes every weight. Each gather is issued one turn ahead of its use.
    """
    units = range(len(storage.units))
    for turn in (-1, *units):
        if turn + 1 in units:
            yield Action.GATHER, FORWARD, turn + 1
        yield Action.COMPUTE, FORWARD, turn
    layers = storage.layers[::-1]
    following = dict(itertools.pairwise(layers))
    if layers:
        yield Action.GATHER, BACKWARD, layers[0]
    for turn in (*reversed(units), -1):
        if turn in following:
            yield Action.GATHER, BACKWARD, following[turn]
        yield Action.COMPUTE, BACKWARD, turn
        if turn >= 0 and storage.units[turn].trained.size:
            yield Action.REDUCE, BACKWARD, turn


def schedule(program: Program, shard: int) -> Schedule:
    tasks = _release_after_last_use(list(_tasks(program, shard)))
    result = Schedule(program, tuple(tasks), _dependencies(tasks))
    check(result)
    return result


def _read(step: Step, phase: Phase) -> list[int]:
    nodes = step.segment.forward if phase is FORWARD else step.segment.backward
    return [step.units[position] for position in step.segment.units_read(nodes)]


def _tasks(program: Program, shard: int) -> Iterator[Task]:
    steps_at: dict[int, list[int]] = defaultdict(list)
    late: set[int] = set()
    reach = -1
    for index, step in enumerate(program.steps):
        reach = max((reach, *step.units))
        steps_at[reach].append(index)
        late.update(unit for unit in step.units if unit < reach)
    turns = {unit: position % 2 for position, unit in enumerate(program.storage.layers)}
    trained = [unit for unit in turns if program.storage.units[unit].trained.size]
    # Without sharding a gradient is written where it stays, and needs no shared buffer.
    gradient_turns = {unit: position % 2 for position, unit in enumerate(trained) if shard > 1}

    def weights(unit: int) -> Access:
        return Access("weights", unit, None if unit in late else turns.get(unit))

    def gradient(unit: int) -> Access:
        return Access("gradients", unit, None if unit in late else gradient_turns.get(unit))

    @functools.cache
    def calls_of(segment: Segment, phase: Phase) -> list[Launch]:
        return launches(segment, segment.forward if phase is FORWARD else segment.backward)

    claimed: set[int] = set()

    def claim(units: list[int]) -> Iterator[Task]:
        yield from (Task(Action.CLAIM, BACKWARD, u, fills=gradient(u)) for u in units if u not in claimed)
        claimed.update(units)

    for action, phase, unit in itinerary(program.storage):
        if phase is BACKWARD and not any(program.reached):
            return
        if action is Action.GATHER:
            # Other ranks may need a late layer again, so it is gathered though this one still holds it.
            into = weights(unit) if phase is FORWARD else Access("weights", unit, turns[unit])
            yield Task(action, phase, unit, fills=into)
        elif action is Action.REDUCE:
            yield from claim([unit])
            yield Task(action, phase, unit, writes=(gradient(unit),))
        else:
            for index in steps_at[unit] if phase is FORWARD else reversed(steps_at[unit]):
                step = program.steps[index]
                if phase is BACKWARD and not step.segment.gradients:
                    continue
                written = [step.units[p] for p in step.segment.units_written] if phase is BACKWARD else []
                yield from claim(written)
                reads = tuple(map(weights, _read(step, phase)))
                task = Task(action, phase, index, reads=reads, writes=tuple(map(gradient, written)))
                yield from _parts(task, calls_of(step.segment, phase))
    storage = program.storage
    if storage.tp > 1 and any(trained and slot.has_copies for _, trained, slot in storage.slots()):
        yield Task(Action.SUM_COPIES, BACKWARD, -1)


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


def _dependencies(tasks: list[Task]) -> "nx.DiGraph[Task]":
    dag: nx.DiGraph[Task] = nx.DiGraph()
    latest: dict[str, Task] = {}
    filler: dict[Access, Task] = {}
    last_user: dict[object, Task] = {}
    reducing: list[Task] = []
    exchanges: dict[int, Task] = {}  # of the present step
    for task in tasks:
        dag.add_node(task)
        edges = [(latest.get("compute"), "issue"), (latest.get(task.stream), "stream")]
        edges += [(filler[access], "data") for access in (*task.reads, *task.writes)]
        edges += [(exchanges[part], "data") for part in task.awaits]
        if task.action is Action.EXCHANGE:
            exchanges[task.part] = task
        elif task.action is Action.SUM_COPIES:
            edges += [(reduce, "data") for reduce in reducing]
        elif task.action is Action.REDUCE:
            edges.append((last_user[task.writes[0].buffer], "data"))
            reducing.append(task)
        elif task.action is Action.CLAIM:
            # At most two gradients are in flight, also where they have memory of their own.
            edges += [(reduce, "reuse") for reduce in reducing[:-1]]
            del reducing[:-1]
        elif task.action is Action.GATHER and task.fills is not None:
            edges.append((last_user.get(task.fills.buffer), "reuse"))
        dag.add_edges_from(
            (before, task, {"reason": reason}) for before, reason in edges if before is not None
        )
        latest[task.stream] = task
        if task.fills is not None:
            filler[task.fills] = task
        last_user |= {access.buffer: task for access in (*task.reads, *task.writes, task.fills) if access}
    return dag
