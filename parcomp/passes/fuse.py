"""Replaces subgraphs by fused operators. Every rule looks at structure alone, never at a name or a class."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import alike, arguments, aten, call, is_item, item, packet, results, shape, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Program, Segment
from parcomp.ir.sizes import Size, same
from parcomp.passes.merge import merge_siblings
from parcomp.passes.patterns import Either, Found, matches, rewrite
from parcomp.passes.simplify import drop_identity

_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def fuse_operators(program: Program, everything: bool) -> Program:
    """Without `everything`, attention alone is fused."""

    def fuse(segment: Segment) -> Segment:
        graph = segment.graph
        rewrite(graph, attention)
        if everything:
            for rule in (rms_norm, layer_norm, rotary, gated_pair, drop_identity):
                rewrite(graph, rule)
        return replace(segment, outputs=tuple(results(graph)))

    return program.map_segments(fuse)


def fuse_projections(program: Program) -> Program:
    """Merged GEMMs and their readers. These depend on where weights lie, so they come after the split."""

    def fuse(segment: Segment) -> Segment:
        merge_siblings(segment.graph)
        for rule in (gated, split_rotary, residual):
            rewrite(segment.graph, rule)
        return replace(segment, outputs=tuple(results(segment.graph)))

    return program.map_segments(fuse)


def _suits_kernel(*nodes: Any) -> bool:
    return all(isinstance(x, Node) and val(x).dtype in _KERNEL_DTYPES and val(x).ndim for x in nodes)


def _is_last(dim: Any, node: Node) -> bool:
    return dim in (-1, val(node).ndim - 1)


def attention(graph: Graph, node: Node) -> Node | None:
    if packet(node) is not aten.scaled_dot_product_attention:
        return None
    given = arguments(node)
    inputs = [given[name] for name in ("query", "key", "value")]
    q, k, v = (val(x).shape for x in inputs)
    if given["attn_mask"] is not None or not _suits_kernel(*inputs) or len(q) != 4 or len(k) != 4:
        return None
    if not same(k, v) or not same((q[0], *q[2:]), (k[0], *k[2:])):
        return None
    if any(isinstance(x, Size) for x in (*shape(inputs[0])[1::2], shape(inputs[1])[1], given["scale"])):
        return None
    if q[3] > 256 or q[1] % k[1] or given["dropout_p"] >= 1:
        return None
    scale = int(q[3]) ** -0.5 if given["scale"] is None else given["scale"]
    by_token = [call(graph, aten.transpose.int, x, 1, 2) for x in inputs]
    fused = call(
        graph, ops.attention.default, *by_token, None, given["is_causal"], 0, scale, 0.0, given["dropout_p"]
    )
    return call(graph, aten.transpose.int, item(graph, fused, 0), 1, 2)


_SQUARE = Either((aten.pow, "x", 2.0), (aten.mul, "x", "x"), (aten.square, "x"))
_MEAN_SQUARE = (aten.add, (aten.mean, _SQUARE, ["dim"], True), "eps")
_NORMALISED = Either(
    (aten.mul, "x", Either((aten.rsqrt, _MEAN_SQUARE), (aten.pow, _MEAN_SQUARE, -0.5))),
    (aten.div, "x", (aten.sqrt, _MEAN_SQUARE)),
)
_RMS_NORM = Either(
    (aten.mul, _NORMALISED, Either((aten.add, "weight", "offset"), "weight")),
    (aten.rms_norm, "x", ["width"], "weight", "eps"),
)


def _scales_rows(x: Node, *vectors: Any) -> bool:
    return _suits_kernel(x, *vectors) and all(same(val(v).shape, val(x).shape[-1:]) for v in vectors)


def rms_norm(graph: Graph, node: Node) -> Node | None:
    for found in matches(_RMS_NORM, node):
        x, weight, eps, offset = found["x"], found["weight"], found["eps"], found.get("offset", 0.0)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        numbers = isinstance(eps, int | float) and isinstance(offset, int | float)
        if numbers and _scales_rows(x, weight) and _is_last(found.get("dim", -1), x):
            return item(graph, call(graph, ops.rms_norm.default, x, weight, float(eps), float(offset)), 0)
    return None


def layer_norm(graph: Graph, node: Node) -> Node | None:
    for found in matches((aten.layer_norm, "x", ["width"], "weight", "bias", "eps", "cudnn"), node):
        x, weight, bias = found["x"], found["weight"], found["bias"]
        if _scales_rows(x, weight, *([] if bias is None else [bias])):
            return item(graph, call(graph, ops.layer_norm.default, x, weight, bias, found["eps"]), 0)
    return None


def _rotated(first: Any, second: Any) -> Any:
    turned = (aten.cat, [(aten.neg, second), first], "joined")
    return (aten.add, (aten.mul, "x", "cos"), (aten.mul, turned, "sin"))


_HALVES = (aten.chunk, "x", 2, "dim")
_ROTARY = Either(
    _rotated((aten.slice, "x", "dim", Either(0, None), "half"), (aten.slice, "x", "dim", "half", "end")),
    _rotated((operator.getitem, _HALVES, 0), (operator.getitem, _HALVES, 1)),
)


def _is_rotary(found: Found) -> bool:
    x, cos, sin = found["x"], found["cos"], found["sin"]
    if not _suits_kernel(x, cos, sin) or val(x).ndim != 4 or cos.meta["needs_grad"] or sin.meta["needs_grad"]:
        return False
    width, end = shape(x)[-1], found.get("end")
    return (
        isinstance(width, int)
        and width == 2 * found.get("half", width // 2)
        and (end is None or (isinstance(end, int) and end >= width))
        and _is_last(found["dim"], x)
        and _is_last(found["joined"], x)
        and same(val(cos).shape, val(sin).shape)
    )


def rotary(graph: Graph, node: Node) -> Node | None:
    for found in matches(_ROTARY, node):
        if isinstance(found.get("half", 0), int) and _is_rotary(found) and val(found["cos"]).ndim <= 4:
            x = found["x"]
            table = [*[1] * (4 - val(found["cos"]).ndim), *shape(found["cos"])]
            for heads, tokens in ((1, 2), (2, 1)):
                batch, length, width = (shape(x)[dim] for dim in (0, tokens, 3))
                rows = [table[0], table[tokens], table[3]]
                if table[heads] == 1 and (
                    same(rows, (1, length, width)) or same(rows, (batch, length, width))
                ):
                    cos, sin = (_table(graph, found[name], rows) for name in ("cos", "sin"))
                    if heads == 2:
                        return call(graph, ops.rotary.default, x, cos, sin)
                    turned = call(
                        graph, ops.rotary.default, call(graph, aten.transpose.int, x, 1, 2), cos, sin
                    )
                    return call(graph, aten.transpose.int, turned, 1, 2)
    return None


def _table(graph: Graph, node: Node, rows: list[Any]) -> Node:
    if packet(node) is aten.unsqueeze and same(val(node.args[0]).shape, rows):
        return node.all_input_nodes[0]
    return call(graph, aten.reshape.default, node, rows)


def gated_pair(graph: Graph, node: Node) -> Node | None:
    activated = Either((aten.silu, "gate"), (aten.gelu, "gate", "approximate"))
    for found in matches((aten.mul, activated, "up"), node):
        gate, up = found["gate"], found["up"]
        if _suits_kernel(gate, up) and alike(gate, up):
            activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[found.get("approximate")]
            return call(graph, ops.gated_pair.default, gate, up, activation)
    return None


def _whole_of(parts: list[Any]) -> Node | None:
    """The tensor that these are, in order, all the pieces of along the last dimension."""
    if not all(is_item(part) for part in parts):
        return None
    split = parts[0].args[0]
    if packet(split) not in (aten.split, aten.split_with_sizes, aten.chunk):
        return None
    in_order = [part.args for part in parts] == [(split, i) for i in range(len(val(split)))]
    whole: Node = split.args[0]
    return whole if in_order and _is_last(arguments(split)["dim"], whole) else None


def gated(graph: Graph, node: Node) -> Node | None:
    """A gate and its multiplicand that come from one GEMM are read, and differentiated, as one tensor."""
    if packet(node) is not ops.gated_pair or (whole := _whole_of(list(node.args[:2]))) is None:
        return None
    return call(graph, ops.gated.default, whole, node.args[2])


def split_rotary(graph: Graph, node: Node) -> Node | None:
    """Attention whose q, k and v come from one GEMM gets them from one kernel, with no concatenation back."""
    if not is_item(node) or packet(attend := node.all_input_nodes[0]) is not ops.attention:
        return None
    heads = [(ops.rotary, (aten.reshape, name, f"{name} shape"), "cos", "sin") for name in "qk"]
    for found in matches([*heads, (aten.reshape, "v", "v shape")], attend.args[:3], {"": None}):
        whole = _whole_of([found[name] for name in "qkv"])
        q, k, _ = (shape(x) for x in attend.args[:3])
        if whole is not None and val(whole).dtype == val(node).dtype and same(val(whole).shape[:-1], q[:2]):
            parts = call(graph, ops.split_rotary.default, whole, found["cos"], found["sin"], q[2], k[2])
            inputs = [item(graph, parts, i) for i in range(3)]
            return item(graph, call(graph, attend.target, *inputs, *attend.args[3:]), 0)
    return None


def residual(graph: Graph, node: Node) -> Node | None:
    if node.target is not aten.add.Tensor or arguments(node)["alpha"] != 1 or len(node.all_input_nodes) != 2:
        return None
    for linear, other in (node.all_input_nodes[::-1], node.all_input_nodes):
        is_free = packet(linear) is ops.linear and len(linear.users) == 1 and linear.args[3] is None
        if is_free and alike(linear, other):
            return call(graph, linear.target, *linear.args[:3], other, linear.args[4])
    return None
