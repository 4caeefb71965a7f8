"""Finds the sequence in a trace and the dimensions that hold it, and names the ways to share them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from parcomp.ir.graph import aten, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Trace
from parcomp.ir.sizes import same, size
from parcomp.passes.rowwise import dims
from parcomp.runtime.cuts import share_length

Dim = int | None  # the dimension of which a rank has its share; None for a value that is whole


class Way(NamedTuple):
    """Given these shares of its operands, a call gives those of its results."""

    inputs: tuple[Dim, ...]
    outputs: tuple[Dim, ...]
    seeds: bool = False  # whether it is worth splitting though none of its operands is split yet


@dataclass(frozen=True, eq=False)
class Tokens:
    """A dimension holds tokens if its size is a multiple of `length`, as that of a flattened batch is.

    What a dimension stands for is a matter of speed alone: any that an operator's rule allows can be split.
    """

    length: Any
    ranks: int
    _sequences: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, trace: Trace, ranks: int) -> "Tokens | None":
        """By attention, or by the main input."""
        fused, dense = (
            [val(node.args[0]).shape[dim] for node in trace.graph.find_nodes(op="call_function", target=op)]
            for op, dim in ((ops.attention.default, 1), (aten.scaled_dot_product_attention.default, -2))
        )
        main = [d.value for d in trace.symbols.dimensions if d.name == "seq" and d.value.node.expr.is_Symbol]
        lengths = *fused, *main, *dense
        return cls(lengths[0], ranks) if lengths and size(lengths[0]) != 1 and lengths[0] >= 1 else None

    def sequences(self, value: Node, dim: int) -> Any:
        """How many a dimension holds, or None."""
        n, key = val(value).shape[dim], dims(val(value))[dim]
        if key not in self._sequences:
            count = n // self.length
            self._sequences[key] = count if key != 1 and same([count * self.length], [n]) else None
        return self._sequences[key]

    def candidates(self, value: Node) -> list[int]:
        """The dimensions that hold tokens. Those of one sequence come first."""
        found = [dim for dim in range(val(value).ndim) if self.sequences(value, dim) is not None]
        return sorted(found, key=lambda dim: not same([val(value).shape[dim]], [self.length]))

    def local_size(self, value: Node, dim: int) -> Any:
        return self.sequences(value, dim) * share_length(self.length, self.ranks)
