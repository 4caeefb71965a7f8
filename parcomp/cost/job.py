"""What a schedule is priced for: a plan, the hardware, and the sizes of one call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from parcomp.ir.sizes import SYMBOLIC, Size
from parcomp.plan import Plan
from parcomp.plan.cluster import Cluster


@dataclass(frozen=True, eq=False)
class Job:
    """The plan is a resolved one, and the ranks fill the cluster's nodes in order."""

    plan: Plan
    cluster: Cluster
    world: int
    sizes: Mapping[sympy.Symbol, int]
    _known: dict[sympy.Basic, int] = field(default_factory=dict, init=False, repr=False)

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
