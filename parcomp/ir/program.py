"""A traced model: whole at first, then as steps that share segments."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import placeholders
from parcomp.ir.sizes import Symbols
from parcomp.runtime.cuts import Split
from parcomp.runtime.storage import Fp8, Slot, Storage


class Kind(enum.Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"


@dataclass(frozen=True, eq=False)
class Source:
    """Where a placeholder of the whole graph gets its tensor. It is the placeholder's meta `source`."""

    kind: Kind
    name: str
    index: int = 0  # of an input, among the call's tensors
    constant: torch.Tensor | None = None


def parameter_name(node: object) -> str | None:
    """The name of the parameter that a node of the whole graph stands for, if it does."""
    source = node.meta.get("source") if isinstance(node, Node) else None
    return source.name if source and source.kind is Kind.PARAMETER else None


@dataclass(frozen=True)
class Trace:
    """One call signature of a model as one graph.

    The graph returns the model's tensors, then the new value of each source in `updated`. A result of
    None is logits that are never built.
    """

    graph: Graph
    symbols: Symbols
    updated: tuple[Source, ...]


@dataclass(frozen=True)
class Span:
    """A weight as a range of a unit's flat buffer: one parameter, or several that were merged.

    It is the meta `span` of a segment's placeholder.
    """

    unit: int  # a position in the step's units
    trained: bool
    offset: int
    shape: tuple[int, ...]
    names: tuple[str, ...]  # inside the unit
    shared: bool  # whether another step reads it too
    split: Split | None = None  # of the parameter, of which the range is then this rank's part
    abuts: bool = True  # whether it follows its neighbour with no gap on every tensor-parallel rank
    fp8: Fp8 = field(default_factory=Fp8)
    is_scale: bool = False  # whether it is no range, but the scale of the one at this offset

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)


class Placement(enum.Enum):
    """How backward comes by a value of forward's."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"


@dataclass(frozen=True, eq=False)
class Segment:
    """A stretch of the model. Equal stretches share one, so a pass costs per distinct layer.

    Once differentiated, the graph is joint, and the fields after `outputs` say which node is what.
    """

    name: str
    graph: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    cotangents: tuple[Node | None, ...] = ()  # for each output
    input_grads: tuple[Node | None, ...] = ()  # for each input
    weight_grads: Mapping[Node, Node] = field(default_factory=dict)
    accumulated: frozenset[Node] = frozenset()  # weights whose gradient a later step has begun
    # Set by placement: the calls of each pass in order, and what one hands to the other.
    placements: Mapping[Node, Placement] = field(default_factory=dict)
    forward: tuple[Node, ...] = ()
    backward: tuple[Node, ...] = ()
    saved: tuple[Node, ...] = ()
    byproducts: Mapping[Node, Node] = field(default_factory=dict)  # a derivative, and a value it recomputes
    chunk_bytes: int = 0  # of a fused loss's logits, or 0 for the kernel's own choice
    # Set by reuse.
    overwriting: frozenset[Node] = frozenset()  # calls that destroy an argument
    deferred: frozenset[Node] = frozenset()  # linears whose residual the norm after them adds
    absorbed: frozenset[Node] = frozenset()  # linears that forward runs inside the gate after them
    in_te: frozenset[Node] = frozenset()  # calls that go to Transformer Engine
    zeroed: frozenset[Node] = frozenset()  # in backward, values that come only from absent gradients

    @property
    def weights(self) -> list[Node]:
        return [node for node in placeholders(self.graph) if "span" in node.meta]

    @property
    def gradients(self) -> list[Node]:
        return [*(grad for grad in self.input_grads if grad is not None), *self.weight_grads.values()]

    @property
    def offloaded(self) -> list[Node]:
        return [node for node in self.saved if self.placements.get(node) is Placement.OFFLOAD]

    def units_read(self, nodes: tuple[Node, ...]) -> list[int]:
        """The positions of the units whose weights these nodes read."""
        return sorted({span(x).unit for node in nodes for x in node.all_input_nodes if "span" in x.meta})

    @property
    def units_written(self) -> list[int]:
        return sorted({span(weight).unit for weight in self.weight_grads})


def span(node: Any) -> Span:
    found: Span = node.meta["span"]
    return found


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that passes between steps, or into the program."""

    name: str
    val: torch.Tensor
    source: Source | None = None


@dataclass(frozen=True)
class Step:
    """One run of a segment."""

    segment: Segment
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    units: tuple[int, ...]
    layer: int | None  # the unit of the layer that this step belongs to


@dataclass(frozen=True)
class Program:
    storage: Storage
    symbols: Symbols
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    updates: tuple[tuple[Value, Value], ...]  # an input, and what it holds after the call
    # Set by differentiation: for each output, the parameters (by name) and inputs that its gradient reaches.
    reached: tuple[frozenset[str | Value], ...] = ()
    report: tuple[str, ...] = ()  # set by partitioning: what it split, and what it did not
    cp: int = 1
    context: tuple[str, ...] = ()  # as `report`, for context parallelism
    experts: tuple[str, ...] = ()  # and for expert parallelism
    # Of a pipeline's stage, which is the program of one microbatch: the units that it gathers.
    units: tuple[int, ...] | None = None

    @property
    def groups(self) -> list[str]:
        """The kinds of ranks that this one shares a call with."""
        return ["tp"] * (self.storage.tp > 1) + ["cp"] * (self.cp > 1)

    @property
    def segments(self) -> list[Segment]:
        return list(dict.fromkeys(step.segment for step in self.steps))

    def map_segments(self, change: Callable[[Segment], Segment]) -> "Program":
        """Changes each distinct segment once, so that steps which shared one still do."""
        changed = {segment: change(segment) for segment in self.segments}
        return replace(self, steps=tuple(replace(s, segment=changed[s.segment]) for s in self.steps))

    def slot(self, step: Step, weight: Node) -> Slot:
        """The parameter that a weight of this step is, until weights are merged."""
        unit = self.storage.units[step.units[span(weight).unit]]
        slots = (*unit.trained.slots, *unit.frozen.slots)
        return next(slot for slot in slots if (unit.name_of(slot),) == span(weight).names)

    def parameters_in(self, step: Step, weight: Node) -> list[str]:
        """The trained parameters that a weight of this step covers."""
        covered = span(weight)
        slots = self.storage.units[step.units[covered.unit]].trained.slots
        return [slot.name for slot in slots if covered.offset <= slot.offset and slot.stop <= covered.stop]


def differentiable(program: Program) -> tuple[bool, ...]:
    """For each output, whether backward takes its gradient."""
    seeded = {
        value
        for step in program.steps
        for value, cotangent in zip(step.outputs, step.segment.cotangents, strict=True)
        if cotangent is not None and any(program.reached)
    }
    return tuple(output in seeded for output in program.outputs)


def dying_values(program: Program) -> list[list[Value]]:
    """For each step, the inputs that forward needs no longer once it has run."""
    lasting = {*program.inputs, *program.outputs, *(new for _, new in program.updates)}
    last_read = {value: index for index, step in enumerate(program.steps) for value in step.inputs}
    return [
        [value for value in step.inputs if last_read[value] == index and value not in lasting]
        for index, step in enumerate(program.steps)
    ]
