"""Says where each node comes from in the model, and how the tensor-parallel ranks hold its value.

These are the meta `module`, `line` and `layout`. Folding and the plan's pins go by the module. After those,
only messages, reports and pictures read any of them.
"""

from typing import Any

from torch.fx import Graph, Node

from parcomp.ir import exchanges
from parcomp.ir.graph import aten, is_item, packet, val
from parcomp.ir.layout import PARTIAL, WHOLE, Layout
from parcomp.ir.operators import ops
from parcomp.ir.sizes import same
from parcomp.runtime.cuts import Split

_LEAVING = (exchanges.leave, exchanges.leave_summed, exchanges.leave_gathered)


def origins(graph: Graph) -> dict[Node, dict[str, Any]]:
    """Each node's meta, as far as it is known. One that a pass made without any takes its neighbours'."""
    found = {x: {k: x.meta[k] for k in ("module", "line", "layout") if k in x.meta} for x in graph.nodes}
    for node in reversed(graph.nodes):
        if node.op == "call_function" and "module" not in node.meta:
            reader = next((found[user] for user in node.users if "module" in found[user]), {})
            found[node] = {key: reader[key] for key in ("module", "line") if key in reader} | found[node]
        if "layout" not in node.meta:
            # An addend lies as its sum does.
            sums = (user for user in node.users if packet(user) is aten.add and "layout" in found[user])
            if total := next((user for user in sums if same(val(user).shape, val(node).shape)), None):
                found[node]["layout"] = found[total]["layout"]
    for node in graph.nodes:
        if "layout" not in found[node] and (layout := _from_inputs(node, found)):
            found[node]["layout"] = layout
    return found


def _from_inputs(node: Node, found: dict[Node, dict[str, Any]]) -> Layout | None:
    """For a merged GEMM and the pieces of its result, and for a copy."""
    given = [found[x].get("layout") for x in node.all_input_nodes]
    if packet(node) is ops.linear and len(given) > 1:
        x, weight = given[:2]
        if isinstance(weight, Split):
            return PARTIAL if weight.dim else Split(val(node).ndim - 1, weight.cut)
        return x
    if is_item(node) or packet(node) in (aten.split_with_sizes, aten.contiguous, aten.clone):
        return given[0]
    return None


def gradient_layout(node: Node, layout: Layout) -> Layout:
    """Inside the compiled call a whole value has a partial gradient, and the other way round."""
    swapped: dict[Layout, Layout] = {WHOLE: PARTIAL, PARTIAL: WHOLE}
    return WHOLE if node.target in _LEAVING else swapped.get(layout, layout)
