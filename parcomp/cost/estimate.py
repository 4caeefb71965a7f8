"""What the cost model says of one rank's training step. Times are seconds, and sizes are bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from parcomp.cost.job import Job
from parcomp.ir.schedule import Schedule, Task
from parcomp.runtime.rounds import Pass


@dataclass(frozen=True)
class Transfer:
    """A collective, or a copy to or from the host. A task can be several."""

    # "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send", "offload" or "reload"
    operation: str
    group: str  # "shard", "replicas", "tp", "cp", "ep", "expert shard", "expert replicas", "pp" or "host"
    ranks: int
    nodes: int  # that its ranks lie on
    bytes: int  # of the whole buffer
    alone_s: float  # with its links to itself


@dataclass(frozen=True)
class Interval:
    start: float
    stop: float
    transfers: tuple[Transfer, ...] = ()
    exposed_s: float = 0.0  # for which computation stood waiting for this task


class Message(NamedTuple):
    """What a pipeline's stage sends on, or back, for each microbatch."""

    backward: bool
    times: int
    transfer: Transfer


@dataclass(frozen=True)
class Timeline:
    """One call, forward and backward. A step is `accumulate` calls and the optimizer."""

    intervals: Mapping[Task, Interval]
    call_s: float
    compute_s: float  # of a call, with nothing to wait for
    optimizer_s: float
    step_s: float
    exposed_comm_s: float  # in a step, host copies included
    model_flops: float  # of a call's GEMMs and attention on this rank, without recomputation
    # With `compute_s` and the intervals' `exposed_s`, these make up a call.
    issuing_s: float = 0.0  # for which the GPU waits for the host to issue work
    slowdown_s: float = 0.0  # by which collectives and casts slow the computation beside them
    bubble_s: float = 0.0  # for which a pipeline's rank waits for the other stages
    # In a pipeline, `intervals` are of one microbatch on one rank.
    microbatches: int = 1
    passes: Mapping[Pass, Interval] = field(default_factory=dict)  # of all ranks
    messages: tuple[Message, ...] = ()
    settling: Mapping[Task, Interval] = field(default_factory=dict)  # the reductions, once a call


@dataclass(frozen=True)
class Memory:
    """By category: "parameters", "gradients", "optimizer", "buffers", "activations" and "temporaries"."""

    during: Mapping[Task, Mapping[str, int]]  # at each task's highest point
    at_peak: Mapping[str, int]
    peak_at: str  # where that is, in words
    host: Mapping[str, int]

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    @property
    def host_peak(self) -> int:
        return sum(self.host.values())


@dataclass(frozen=True)
class Estimate:
    schedule: Schedule
    job: Job
    timeline: Timeline
    memory: Memory
