"""Gives equal computations one spelling, so that later passes have one form to look for."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, call, inherit, packet, shape, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Trace
from parcomp.ir.sizes import same, size
from parcomp.passes.patterns import Either, match, matches, rewrite

_SLICE_END = 2**63 - 1


def simplify(trace: Trace, fuse: bool) -> Trace:
    """With `fuse`, products with a weight matrix become parcomp's `linear`."""
    fusing = (spell_linear, lift_reshapes, spell_gelu) if fuse else ()
    for rule in (spell_slice, drop_identity, spell_unsort, *fusing):
        rewrite(trace.graph, rule)
    return trace


def drop_identity(graph: Graph, node: Node) -> Node | None:
    op = packet(node)
    if op not in (aten.slice, aten.reshape, aten.expand, aten.transpose, aten.t, aten._to_copy, aten.clone):
        return None
    source = node.all_input_nodes[0]
    if op is aten.slice:
        given = arguments(node)
        is_whole = given["start"] in (0, None) and given["end"] in (_SLICE_END, None) and given["step"] == 1
        return source if is_whole else None
    if op in (aten.reshape, aten.expand) and same(val(node).shape, val(source).shape):
        return source
    if op is aten.clone:
        # It is there to make a reshape possible, and reshape copies by itself where it must.
        return (
            source
            if all(packet(user) is aten.reshape for user in node.users) and _is_strided(source)
            else None
        )
    if packet(source) is not op:
        return None
    inner = source.all_input_nodes[0]
    if op is aten.reshape:
        return (
            inner if same(val(inner).shape, val(node).shape) else call(graph, node.target, inner, shape(node))
        )
    if op in (aten.transpose, aten.t):
        return inner if _swapped(node) == _swapped(source) else None
    if op is aten._to_copy and val(source).dtype == torch.float32:
        return inner if val(inner).dtype == val(node).dtype == torch.bfloat16 else None
    return None


def _is_strided(node: Node) -> bool:
    return packet(node) in (aten.transpose, aten.permute, aten.t)


def _swapped(node: Node) -> set[int]:
    return {dim % max(val(node).ndim, 1) for dim in node.args[1:] if isinstance(dim, int)}


def spell_slice(graph: Graph, node: Node) -> Node | None:
    """Indexing one dimension by a constant list of consecutive numbers, as in `x[..., [-2], :]`."""
    if node.target is not aten.index.Tensor or graph.output_node() in node.users:
        return None
    x, indices = arguments(node).values()
    if len(given := [(dim, index) for dim, index in enumerate(indices) if index is not None]) != 1:
        return None
    dim, index = given[0]
    while packet(index) is aten.lift_fresh_copy:
        index = index.args[0]
    constant = getattr(index.meta.get("source"), "constant", None)
    length = size(val(x).shape[dim])
    if constant is None or constant.ndim != 1 or constant.dtype != torch.int64 or not isinstance(length, int):
        return None
    picked = [i + length if i < 0 else i for i in constant.tolist()]
    if not picked or picked[0] < 0 or picked != list(range(length)[picked[0] : picked[-1] + 1]):
        return None
    return call(graph, aten.slice.Tensor, x, dim, picked[0], picked[-1] + 1)


_INVERSE = (aten.index_put, "blank", ["order"], "numbers")


def spell_unsort(graph: Graph, node: Node) -> Node | None:
    """Reading rows by the inverse of a sort's order is writing them by that order, which needs no range."""
    found = match((aten.index, "x", [_INVERSE]), node)
    if not found or not match((operator.getitem, (aten.sort, "keys"), 1), found["order"]):
        return None
    x, order, numbers = node.all_input_nodes[0], found["order"], found["numbers"]
    shapes = val(x).shape[:1], val(found["blank"]).shape, val(numbers).shape
    if numbers.target is not aten.arange.default or not all(same(s, val(order).shape) for s in shapes):
        return None
    return call(graph, aten.index_copy.default, call(graph, aten.empty_like.default, x), 0, order, x)


_LINEAR = (aten.linear, "x", "weight", "bias")
_TRANSPOSED = Either(
    (aten.addmm, "bias", "x", "weight"), (aten.matmul, "x", "weight"), (aten.mm, "x", "weight")
)


def spell_linear(graph: Graph, node: Node) -> Node | None:
    if not match(Either(_LINEAR, _TRANSPOSED), node):
        return None
    given: list[Any] = [*arguments(node).values(), None]
    x, weight, bias = (*given[1:3], given[0]) if packet(node) is aten.addmm else given[:3]
    if weight.op != "placeholder" or val(weight).ndim != 2 or not val(x).is_floating_point():
        return None
    if bias is not None and not same(val(bias).shape, val(node).shape[-1:]):
        return None
    if any(val(other).dtype != val(x).dtype for other in (weight, bias) if other is not None):
        return None
    linear = graph.call_function(ops.linear.default, (x, weight, bias, None, packet(node) is not aten.linear))
    # Working the type out again would be most of this pass's time.
    linear.meta.update(val=val(node), needs_grad=node.meta["needs_grad"])
    return linear


def lift_reshapes(graph: Graph, node: Node) -> Node | None:
    """A linear between a flattening and its undoing is a linear of the unflattened input."""
    if packet(node) is not aten.reshape or packet(linear := node.all_input_nodes[0]) is not ops.linear:
        return None
    flat = linear.all_input_nodes[0]
    if packet(flat) is not aten.reshape or len(linear.users) > 1:
        return None
    if not same(val(node).shape[-1:], val(linear).shape[-1:]):
        return None
    x, wanted = flat.all_input_nodes[0], [*shape(node)[:-1], shape(flat)[-1]]
    if not same(val(x).shape, wanted):
        x = call(graph, aten.reshape.default, x, wanted)
    lifted = call(graph, linear.target, x, *linear.args[1:])
    inherit(lifted, linear)  # The reshape may be another module's, and have another pin.
    return lifted


_CUBIC = (aten.add, "x", (aten.mul, (aten.pow, "x", 3.0), 0.044715))
_TANH = (aten.tanh, (aten.mul, _CUBIC, math.sqrt(2 / math.pi)))


def spell_gelu(graph: Graph, node: Node) -> Node | None:
    for found in matches((aten.mul, (aten.mul, "x", 0.5), (aten.add, _TANH, 1.0)), node):
        return call(graph, aten.gelu.default, found["x"], approximate="tanh")
    return None
