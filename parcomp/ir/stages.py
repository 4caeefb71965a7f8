"""A pipelined call: its trace in three parts, and the schedules of one rank's stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from parcomp.ir.graph import val
from parcomp.ir.program import Program, Segment, Source, Trace, Value, differentiable
from parcomp.ir.schedule import Schedule
from parcomp.ir.sizes import Dimension
from parcomp.runtime.rounds import Backward

ONE_ROW = "it has one row"


@dataclass(frozen=True)
class Microbatches:
    """The body runs on a few rows at a time. What mixes rows runs once, before or after, on every rank."""

    body: Trace
    sources: tuple[Source, ...]  # all but the parameters; `before` and `after` take them all
    batch: Dimension | None = None  # None where the call runs as one
    obstacle: str = ""  # why it does
    before: Segment | None = None  # gives the values of `early`
    after: Segment | None = None  # takes the body's results first, and gives the trace's
    early: tuple[Source, ...] = ()
    cuts: Mapping[Source, int] = field(default_factory=dict)  # where each source has its rows
    joins: tuple[int | None, ...] = ()  # where each of the body's results has them; None for a sum
    is_linear: bool = True  # whether the body's backward is known to be linear in its gradients

    @property
    def is_hindered(self) -> bool:
        """Whether the call has rows that it cannot part."""
        return self.obstacle not in ("", ONE_ROW)

    def backward(self, program: Program) -> Backward:
        """`program` is the body's. A gradient can be computed ahead only if one number scales all of it."""
        wanted = [x for x, has in zip(program.outputs, differentiable(program), strict=True) if has]
        if not wanted:
            return Backward.NONE
        to_inputs = any(isinstance(x, Value) for ends in program.reached for x in ends)
        is_one_sum = len(wanted) == 1 and not wanted[0].val.ndim
        return Backward.INSIDE if is_one_sum and self.is_linear and not to_inputs else Backward.AFTERWARDS

    def account(self, program: Program) -> tuple[str, ...]:
        """For generated code and reports."""
        storage = program.storage
        lines = []
        for stage, units in enumerate(storage.stages):
            tied = [x for x in units if any(x in earlier for earlier in storage.stages[:stage])]
            first, *rest = (storage.units[x].name for x in units if x not in tied)
            also = "".join(f", and a tied copy of {storage.units[x].name}" for x in tied)
            lines.append(f"Stage {stage} has {' to '.join([first, *rest[-1:]])}{also}.")
        if self.obstacle:
            return *lines, f"The call runs as one microbatch, since {self.obstacle}."
        return *lines, _WHEN[self.backward(program)] if self.is_linear else _OWN_BACKWARD


_WHEN = {
    Backward.NONE: "The microbatches have no backward.",
    Backward.INSIDE: "The call runs 1F1B, and holds the gradient until backward() scales it.",
    Backward.AFTERWARDS: (
        "More than one sum can get a gradient, so all microbatches keep their activations until backward()."
    ),
}
_OWN_BACKWARD = (
    "An operator has a backward of its own, which needs the true gradient, so all microbatches keep their "
    "activations until backward()."
)


@dataclass(frozen=True)
class Staged:
    """Each schedule is one microbatch's. `runtime/rounds.py` orders their passes."""

    batches: Microbatches
    program: Program  # of all stages
    schedules: Mapping[int, Schedule]  # this rank's, by stage
    stage_of: tuple[int, ...]  # each step
    # After each stage but the last: the values that go on, and those whose gradient comes back.
    onward: tuple[tuple[Value, ...], ...]
    back: tuple[tuple[Value, ...], ...]


def local_types(program: Program) -> dict[Value, Tensor]:
    """What this rank holds of each value that a step makes."""
    return {
        value: val(node)
        for step in program.steps
        for value, node in zip(step.outputs, step.segment.outputs, strict=True)
    }
