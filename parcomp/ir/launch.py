"""A pass's calls as they run: each node, with what placement and reuse have changed about it."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from parcomp.ir.graph import arguments, is_item, leaves
from parcomp.ir.program import Segment


@dataclass(frozen=True)
class Launch:
    node: Node
    changes: dict[str, Any]  # keyword arguments beside the node's own, or instead of them
    byproduct: Node | None  # a value of forward's that comes as one more result

    @property
    def inputs(self) -> list[Node]:
        if not self.changes:
            return self.node.all_input_nodes
        given = leaves(list((arguments(self.node) | self.changes).values()))
        return list(dict.fromkeys(x for x in given if isinstance(x, Node)))


def launches(segment: Segment, nodes: tuple[Node, ...]) -> list[Launch]:
    """`nodes` are the segment's forward or its backward."""
    changes: dict[Node, dict[str, Any]] = {node: {} for node in nodes if not is_item(node)}
    for node in changes:
        if node in segment.overwriting:
            changes[node]["overwrite"] = True
        if node in segment.deferred:
            changes[node]["residual"] = None
            changes[segment.deferred[node]]["add_to_input"] = arguments(node)["residual"]
    return [Launch(node, changed, segment.byproducts.get(node)) for node, changed in changes.items()]
