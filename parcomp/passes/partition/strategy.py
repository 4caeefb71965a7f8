"""What a sharding rule is: something that lists the ways in which ranks can share one operator's work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from parcomp.ir.graph import call, operands, outputs, val
from parcomp.ir.layout import WHOLE, Layout, local_shape
from parcomp.ir.sizes import size


@dataclass(frozen=True)
class Strategy:
    """Given its operands in these layouts, each rank's own call gives the results in those."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]  # in the order of `outputs(node)`

    @classmethod
    def whole(cls, node: Node) -> "Strategy":
        return cls((WHOLE,) * len(operands(node)), (WHOLE,) * len(outputs(node)))

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return *self.inputs, *self.outputs


class Site(NamedTuple):
    """A call, and the layouts that have been proposed so far for any value."""

    node: Node
    ranks: int
    proposed: Callable[[Node], Sequence[Layout]]

    @property
    def ports(self) -> list[Node]:
        return [*operands(self.node), *outputs(self.node)]


class Local(NamedTuple):
    """One rank's version of a call, to be added to `graph`. `args` and `kwargs` hold its local operands."""

    graph: Graph
    node: Node
    strategy: Strategy
    rank: int
    ranks: int
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def result_shape(self) -> list[Any]:
        shape = local_shape(val(self.node).shape, self.strategy.outputs[0], self.rank, self.ranks)
        return [size(n) for n in shape]

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return call(self.graph, target, *args, **kwargs)

    def unchanged(self) -> Node:
        return self.call(self.node.target, *self.args, **self.kwargs)


class Rule:
    def strategies(self, site: Site) -> Iterator[Strategy]:
        """The strategies in which some port has one of its proposed layouts."""
        raise NotImplementedError

    def suggestions(self, site: Site) -> Iterator[tuple[Node, Layout]]:
        """Layouts worth trying that no neighbour would propose, such as whole heads for each rank."""
        return iter(())

    def contracts(self, node: Node) -> bool:
        """Whether the operator is a product or a look-up, whose matrices are worth splitting."""
        return False

    def build(self, local: Local) -> Node:
        return local.unchanged()
