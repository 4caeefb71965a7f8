"""Replaces subgraphs by fused operators. Every rule looks at structure alone, never at a name or a class."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import alike, arguments, aten, call, item, packet, results, shape, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Program, Segment, Trace
from parcomp.ir.sizes import Size, same
from parcomp.passes import chains, packed
from parcomp.passes.merge import merge_siblings
from parcomp.passes.patterns import Either, Found, is_last, matches, rewrite, suits_kernel
from parcomp.passes.simplify import drop_identity

_AFTER_MERGING = (
    *(packed.gated, packed.split_rotary, packed.norm_rotary),
    *(chains.residual, chains.norm_add, chains.dropout_add, chains.activation, chains.embedding),
)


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
        for rule in _AFTER_MERGING:
            rewrite(segment.graph, rule)
        return replace(segment, outputs=tuple(results(segment.graph)))

    return program.map_segments(fuse)


def with_fused_attention(trace: Trace) -> Trace:
    """A copy, if a model attends with torch's operator. That is otherwise fused only after folding."""
    if not trace.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        return trace
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in trace.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    rewrite(graph, attention)
    return replace(trace, graph=graph)


def attention(graph: Graph, node: Node) -> Node | None:
    if packet(node) is not aten.scaled_dot_product_attention:
        return None
    given = arguments(node)
    inputs = [given[name] for name in ("query", "key", "value")]
    q, k, v = (val(x).shape for x in inputs)
    if given["attn_mask"] is not None or not suits_kernel(*inputs) or len(q) != 4 or len(k) != 4:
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
    return suits_kernel(x, *vectors) and all(same(val(v).shape, val(x).shape[-1:]) for v in vectors)


def rms_norm(graph: Graph, node: Node) -> Node | None:
    for found in matches(_RMS_NORM, node):
        x, weight, eps, offset = found["x"], found["weight"], found["eps"], found.get("offset", 0.0)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        numbers = isinstance(eps, int | float) and isinstance(offset, int | float)
        if numbers and _scales_rows(x, weight) and is_last(found.get("dim", -1), x):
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
    if not suits_kernel(x, cos, sin) or val(x).ndim != 4 or cos.meta["needs_grad"] or sin.meta["needs_grad"]:
        return False
    width, end = shape(x)[-1], found.get("end")
    return (
        isinstance(width, int)
        and width == 2 * found.get("half", width // 2)
        and (end is None or (isinstance(end, int) and end >= width))
        and is_last(found["dim"], x)
        and is_last(found["joined"], x)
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
        if suits_kernel(gate, up) and alike(gate, up):
            activation = chains.ACTIVATION_NAMES[found.get("approximate")]
            return call(graph, ops.gated_pair.default, gate, up, activation)
    return None
