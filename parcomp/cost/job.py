"""What a schedule is priced for: a plan, the hardware, and the sizes of one call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from parcomp.ir.sizes import SYMBOLIC, Size
from parcomp.plan import Plan
from parcomp.plan.cluster import Cluster


class InFlight(NamedTuple):
    """What a pipeline's rank holds at once."""

    place: int
    stages: tuple[int, ...]  # for each step, which of this rank's stages it is in
    # During the passes of each of those stages: how many microbatches await backward in every one.
    awaiting: tuple[frozenset[tuple[int, ...]], ...]
    gradients: int  # whole ones, of all its units
    weights: int  # gathered copies of those that stay
    bytes: int  # of the whole call's inputs and results, and of the messages that are under way

    @property
    def microbatches(self) -> float:
        """The most that await backward, as a multiple of one's way through all of this rank's stages."""
        return max(sum(counts) for mixes in self.awaiting for counts in mixes) / len(self.awaiting)


@dataclass(frozen=True, eq=False)
class Job:
    """The plan is a resolved one, and the ranks fill the cluster's nodes in order."""

    plan: Plan
    cluster: Cluster
    world: int
    sizes: Mapping[sympy.Symbol, int]
    in_flight: InFlight | None = None  # where the sizes are a microbatch's
    _known: dict[sympy.Basic, int] = field(default_factory=dict, init=False, repr=False)

    @property
    def awaiting(self) -> float:
        """How many runs of the schedule hold their activations at once."""
        return self.in_flight.microbatches if self.in_flight else self.plan.live_calls

    @property
    def fuses_gates(self) -> bool:
        """Whether `linear_gated` can be one kernel, which it is only on Hopper and in bf16."""
        is_hopper = any(name in self.cluster.gpu.upper() for name in ("H100", "H20", "H800"))
        return is_hopper and self.plan.precision != "fp32" and self.plan.kernels != "te"

    def number(self, size: Any) -> int:
        """A dimension, or an operator's integer argument, in this call."""
        if not isinstance(size, (Size, *SYMBOLIC)):
            return int(size)
        expr = size.expr if isinstance(size, Size) else size.node.expr
        if expr not in self._known:
            self._known[expr] = int(expr.xreplace({s: sympy.Integer(n) for s, n in self.sizes.items()}))
        return self._known[expr]

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(map(self.number, tensor.shape))

    def bytes(self, value: Any) -> int:
        """Of a node's `val`, laid out densely: a tensor, several, or None."""
        if isinstance(value, tuple | list):
            return sum(map(self.bytes, value))
        return math.prod(self.shape(value)) * value.element_size() if isinstance(value, torch.Tensor) else 0
