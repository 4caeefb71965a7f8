"""A pass's calls as they run: each node, with what placement and reuse have changed about it."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from parcomp.ir.graph import arguments, is_item, leaves, packet
from parcomp.ir.operators import is_kernel
from parcomp.ir.program import Segment


@dataclass(frozen=True)
class Launch:
    node: Node
    kernel: str | None  # the function in parcomp.kernels, unless this is another library's operator
    arguments: dict[str, Any]  # the kernel's
    byproduct: Node | None = None  # a value of forward's that comes as one more result

    @property
    def inputs(self) -> list[Node]:
        if self.kernel is None:
            return self.node.all_input_nodes
        return list(dict.fromkeys(x for x in leaves(self.arguments) if isinstance(x, Node)))


def launches(segment: Segment, nodes: tuple[Node, ...]) -> list[Launch]:
    """`nodes` are the segment's forward or its backward."""
    found: list[Launch] = []
    for node in (node for node in nodes if not is_item(node)):
        before = found[-1] if found else None
        if before and before.node in segment.absorbed and nodes is segment.forward:
            given = {name: before.arguments[name] for name in ("x", "weight")}
            found[-1] = Launch(node, "linear_gated", given | {"activation": arguments(node)["activation"]})
        elif is_kernel(node):
            found.append(_kernel(segment, node, before.node if before else None))
        else:
            found.append(Launch(node, None, {}))
    return found


def _kernel(segment: Segment, node: Node, before: Node | None) -> Launch:
    name, given = packet(node).__name__, arguments(node)
    if node in segment.overwriting:
        given["overwrite"] = True
    if node in segment.deferred:
        given["residual"] = None
    if before in segment.deferred:
        given["add_to_input"] = arguments(before)["residual"]
    if node in segment.byproducts:
        return Launch(node, f"{name}_and_output", given, segment.byproducts[node])
    return Launch(node, name, given)
