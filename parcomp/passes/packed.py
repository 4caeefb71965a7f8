"""Fuses the readers of a merged GEMM, so that they read its result, and write its gradient, whole."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, call, is_item, item, packet, shape, val
from parcomp.ir.operators import ATTENDING, ops
from parcomp.ir.operators_chains import split_norm_rotary
from parcomp.ir.sizes import same
from parcomp.passes.patterns import BELOW_ROOT, Either, Found, is_last, matches


def whole_of(parts: list[Any]) -> Node | None:
    """The tensor that these are, in order, all the pieces of along the last dimension."""
    if not all(is_item(part) for part in parts):
        return None
    split = parts[0].args[0]
    if packet(split) not in (aten.split, aten.split_with_sizes, aten.chunk):
        return None
    in_order = [part.args for part in parts] == [(split, i) for i in range(len(val(split)))]
    whole: Node = split.args[0]
    return whole if in_order and is_last(arguments(split)["dim"], whole) else None


def gated(graph: Graph, node: Node) -> Node | None:
    """A gate and its multiplicand that come from one GEMM are read, and differentiated, as one tensor."""
    if packet(node) is not ops.gated_pair or (whole := whole_of(list(node.args[:2]))) is None:
        return None
    return call(graph, ops.gated.default, whole, node.args[2])


def _heads(name: str) -> Any:
    return (aten.reshape, name, f"{name} shape")


def _normed_heads(name: str) -> Any:
    """A model may put heads first before it norms them, or after."""

    def norm(x: Any) -> Any:
        return (operator.getitem, (ops.rms_norm, x, f"{name} weight", "eps", "offset"), 0)

    return Either(norm(_heads(name)), (aten.transpose, norm((aten.transpose, _heads(name), 1, 2)), 1, 2))


def _packed_inputs(node: Node, heads: Callable[[str], Any]) -> Found | None:
    """For attention's output, where its rotated q and k and its v are the pieces of one tensor, "whole"."""
    if not is_item(node) or packet(attend := node.all_input_nodes[0]) not in ATTENDING:
        return None
    rotated = [(ops.rotary, heads(name), "cos", "sin") for name in "qk"]
    for found in matches([*rotated, _heads("v")], attend.args[:3], BELOW_ROOT):
        whole = whole_of([found[name] for name in "qkv"])
        q, k, _ = (shape(x) for x in attend.args[:3])
        if whole is not None and val(whole).dtype == val(node).dtype and same(val(whole).shape[:-1], q[:2]):
            return found | {"whole": whole, "heads": (q[2], k[2])}
    return None


def _attend(graph: Graph, node: Node, parts: Node) -> Node:
    attend, inputs = node.all_input_nodes[0], [item(graph, parts, i) for i in range(3)]
    return item(graph, call(graph, attend.target, *inputs, *attend.args[3:]), 0)


def split_rotary(graph: Graph, node: Node) -> Node | None:
    """Attention whose q, k and v come from one GEMM gets them from one kernel, with no concatenation back."""
    if (found := _packed_inputs(node, _heads)) is None:
        return None
    tensors = (found[name] for name in ("whole", "cos", "sin"))
    return _attend(graph, node, call(graph, ops.split_rotary.default, *tensors, *found["heads"]))


def norm_rotary(graph: Graph, node: Node) -> Node | None:
    """The same where each head of q and k is normed first."""
    if (found := _packed_inputs(node, _normed_heads)) is None:
        return None
    tensors = (found[name] for name in ("whole", "q weight", "k weight", "cos", "sin"))
    parts = call(graph, split_norm_rotary, *tensors, *found["heads"], found["eps"], found["offset"])
    return _attend(graph, node, parts)
