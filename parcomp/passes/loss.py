"""Fuses the head with its cross-entropy, so that the logits never exist whole."""

from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, call, item, packet, results, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Trace
from parcomp.ir.sizes import same
from parcomp.passes.patterns import rewrite

_MEAN, _SUM = 1, 2


def fuse_loss(trace: Trace, drop_logits: bool) -> Trace:
    """Logits that the model returns prevent the fusion, unless `drop_logits` lets them go unbuilt."""

    def rule(graph: Graph, node: Node) -> Node | None:
        chain = _from_head(node)
        if chain is None:
            return None
        output = graph.output_node()
        if any(user not in (*chain, node, output) for link in chain for user in link.users):
            return None
        returned = results(graph)
        kept = returned[len(returned) - len(trace.updated) :] if drop_logits else returned
        if any(x in chain for x in kept):
            return None
        output.args = ([None if x in chain else x for x in returned],)
        return _fused(graph, chain[-1], arguments(node))

    rewrite(trace.graph, rule)
    return trace


def _from_head(node: Node) -> list[Node] | None:
    """The nodes from a plain cross-entropy's logits back to the linear that makes them."""
    if packet(node) is not aten.cross_entropy_loss:
        return None
    given = arguments(node)
    logits = given["self"]
    plain = given["weight"] is None and given["label_smoothing"] == 0 and given["reduction"] in (_MEAN, _SUM)
    if not plain or val(logits).ndim != 2 or val(given["target"]).dtype != torch.int64:
        return None
    chain = [logits]
    while packet(link := chain[-1]) is aten.reshape or (
        packet(link) is aten._to_copy and val(link).dtype == torch.float32
    ):
        chain.append(link.args[0])
    is_head = packet(link) is ops.linear and not link.args[4]
    return chain if is_head and same(val(link).shape[-1:], val(logits).shape[-1:]) else None


def _fused(graph: Graph, head: Node, given: dict[str, Any]) -> Node:
    x, weight, bias = head.args[:3]
    needs = [isinstance(arg, Node) and arg.meta["needs_grad"] for arg in (x, weight, bias)]
    options = given["ignore_index"], needs[0], needs[1] or needs[2]
    fused = call(graph, ops.linear_cross_entropy.default, x, weight, bias, given["target"], *options)
    total = item(graph, fused, 0)
    if given["reduction"] == _SUM:
        return total
    return call(graph, aten.div.Tensor, total, call(graph, aten.detach.default, item(graph, fused, 1)))
