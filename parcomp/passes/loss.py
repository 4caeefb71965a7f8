"""Fuses the head with its cross-entropy, so that the logits never exist whole."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, call, inherit, item, packet, results, shape, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Trace
from parcomp.ir.sizes import same
from parcomp.passes.patterns import rewrite

MEAN, SUM = 1, 2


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
        return _fused(graph, chain, arguments(node))

    rewrite(trace.graph, rule)
    return trace


def _from_head(node: Node) -> list[Node] | None:
    """The nodes from a plain cross-entropy's logits back to the linear that makes them."""
    if packet(node) is not aten.cross_entropy_loss:
        return None
    given = arguments(node)
    logits = given["self"]
    plain = given["weight"] is None and given["label_smoothing"] == 0 and given["reduction"] in (MEAN, SUM)
    if not plain or val(logits).ndim != 2 or val(given["target"]).dtype != torch.int64:
        return None
    chain = [logits]
    while _is_passed_through(link := chain[-1]):
        chain.append(link.args[0])
    is_head = packet(link) is ops.linear and not link.args[4] and _bends(chain) is not None
    return chain if is_head and same(val(link).shape[-1:], val(logits).shape[-1:]) else None


def _is_passed_through(node: Node) -> bool:
    widens = packet(node) is aten._to_copy and val(node).dtype == torch.float32
    return widens or packet(node) in (aten.reshape, aten.tanh) or _factor(node) is not None


def _factor(node: Node) -> float | None:
    """The positive number that a node multiplies its argument by, if that is what it does."""
    number = node.args[-1] if packet(node) in (aten.mul, aten.div) and not node.kwargs else None
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    return number if packet(node) is aten.mul else 1 / number


def _bends(chain: list[Node]) -> tuple[float, float] | None:
    """The scale and the soft cap, where the chain is `cap * tanh(scale * logits / cap)` or less."""
    factors = [1.0]
    for link in reversed(chain):
        factors[-1] *= _factor(link) or 1.0
        factors += [1.0] * (packet(link) is aten.tanh)
    return None if len(factors) > 2 else (math.prod(factors), sum(factors[1:], 0.0))


def _fused(graph: Graph, chain: list[Node], given: dict[str, Any]) -> Node:
    head = chain[-1]
    x, weight, bias = head.args[:3]
    needs = [isinstance(arg, Node) and arg.meta["needs_grad"] for arg in (x, weight, bias)]
    options = given["ignore_index"], needs[0], needs[1] or needs[2], *(_bends(chain) or ()), None
    # In the shape of the tokens, so that ranks can split both alike.
    labels = call(graph, aten.reshape.default, given["target"], shape(x)[:-1])
    fused = call(graph, ops.linear_cross_entropy.default, x, weight, bias, labels, *options)
    inherit(fused, head)
    total = item(graph, fused, 0)
    if given["reduction"] == SUM:
        return total
    return call(graph, aten.div.Tensor, total, call(graph, aten.detach.default, item(graph, fused, 1)))
