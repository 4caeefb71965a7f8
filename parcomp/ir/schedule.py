"""The schedule: a DAG of tasks on streams, and the check that it can neither stall nor race."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from parcomp.errors import ParcompError
from parcomp.ir.program import Program


class Action(enum.StrEnum):
    GATHER = "gather"  # a unit's weights
    COMPUTE = "compute"  # a step, or a stretch of one between exchanges
    EXCHANGE = "exchange"  # one of a step's tensor-, context- or expert-parallel collectives
    RELEASE = "release"  # a unit's own memory
    CLAIM = "claim"  # a buffer for a unit's gradient
    REDUCE = "reduce"  # a unit's gradient
    SUM_COPIES = "sum copies"  # the gradients of weights that several tensor-parallel ranks hold
    OFFLOAD = "offload"  # a step's offloaded values, to the host
    DROP = "drop"  # their memory on the device, once they are copied
    RELOAD = "reload"  # those values, from the host


_STREAMS = {
    Action.GATHER: "gather",
    Action.REDUCE: "reduce",
    Action.EXCHANGE: "exchange",
    Action.OFFLOAD: "host",
    Action.RELOAD: "host",
}


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Access(NamedTuple):
    """A task's use of a buffer, which holds the weights or the gradient of one unit at a time."""

    pool: str  # "weights", "gradients", or "offloaded" for values of a step
    unit: int  # or that step
    turn: int | None  # which of the pool's shared buffers; None for the unit's own memory

    @property
    def buffer(self) -> tuple[str, int | None, int | None]:
        return self.pool, self.turn, self.unit if self.turn is None else None


@dataclass(frozen=True, eq=False)
class Task:
    action: Action
    phase: Phase
    subject: int  # a unit's index for what moves weights or gradients, else a step's
    fills: Access | None = None  # the buffer that this task takes over
    reads: tuple[Access, ...] = ()
    writes: tuple[Access, ...] = ()
    part: int = 0  # its number among the tasks of its step
    calls: range = range(0)  # its positions among the step's launches
    awaits: tuple[int, ...] = ()  # the parts whose results it needs, which are exchanges
    frees: tuple[int, ...] = ()  # the units whose reductions it waits for, and whose gradients then go

    @property
    def stream(self) -> str:
        return _STREAMS.get(self.action, "compute")

    def __str__(self) -> str:
        return f"{self.action.value} {self.subject}{f'.{self.part}' * bool(self.part)} in {self.phase.value}"


@dataclass(frozen=True)
class Schedule:
    """`tasks` is the order in which the host issues them. An edge of `dag` runs from a task to one that
    waits for it, and its `reason` is "stream", "data", "reuse" or "issue".
    """

    program: Program
    tasks: tuple[Task, ...]
    dag: "nx.DiGraph[Task]"
    replayed: frozenset[int] = frozenset()  # the steps that are priced as CUDA graphs

    @property
    def offloads(self) -> bool:
        return any(task.action is Action.OFFLOAD for task in self.tasks)

    def collectives(self) -> list[tuple[Action, Phase, int]]:
        moving = (task for task in self.tasks if task.stream not in ("compute", "host"))
        return [(task.action, task.phase, task.subject) for task in moving]


class ScheduleError(ParcompError):
    """A pass made a schedule that would hang or race. It is a fault in parcomp, caught before running."""


def check(schedule: Schedule) -> None:
    dag = schedule.dag
    if not nx.is_directed_acyclic_graph(dag):
        raise ScheduleError("tasks wait in a cycle: " + ", ".join(str(e[0]) for e in nx.find_cycle(dag)))
    position = {task: i for i, task in enumerate(schedule.tasks)}
    for before, after in dag.edges:
        if position[before] > position[after]:
            raise ScheduleError(f"{after} is issued before {before}, which it waits for")
    awaited = {(task.phase, task.subject, part) for task in schedule.tasks for part in task.awaits}
    for task in schedule.tasks:
        if task.action is Action.EXCHANGE and (task.phase, task.subject, task.part) not in awaited:
            raise ScheduleError(f"nothing in its step waits for {task}")

    holder: dict[object, int] = {}
    unordered: dict[object, list[Task]] = {}  # a buffer's last writer, then the readers since
    for task in schedule.tasks:
        if task.fills is not None:
            holder[task.fills.buffer] = task.fills.unit
        changes = (*task.writes, *([task.fills] if task.fills else []))
        for access in (*task.reads, *changes):
            if holder.get(access.buffer) != access.unit:
                raise ScheduleError(
                    f"{task} uses a buffer that does not hold unit {access.unit}'s {access.pool}"
                )
            earlier = unordered.get(access.buffer, [])
            for other in earlier if access in changes else earlier[:1]:
                if not nx.has_path(dag, other, task):
                    raise ScheduleError(f"{task} races with {other} for a buffer of {access.pool}")
            unordered[access.buffer] = [task] if access in changes else [*earlier, task]
        if task.action is Action.RELEASE:
            del holder[task.writes[0].buffer]
