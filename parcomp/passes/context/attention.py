"""Gives attention what its queries need of the other ranks' tokens, in one of two ways.

This follows the tensor-parallel split, since it depends on how many heads that leaves to a rank.
"""

import math
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from parcomp.errors import PlanError
from parcomp.ir.graph import aten, call, is_item, item, packet, results, shape
from parcomp.ir.operators import ops
from parcomp.ir.program import Program, Segment
from parcomp.passes.patterns import rewrite

_SEQ, _HEADS = 1, 2


def route_attention(program: Program, method: str) -> Program:
    """`method` is the plan's `cp_attention`."""
    ranks, accounts = program.cp, list[str]()

    def route(graph: Graph, node: Node) -> Node | None:
        if not is_item(node) or packet(attend := node.all_input_nodes[0]) is not ops.spread_attention:
            return None
        heads = shape(attend.args[0])[_HEADS]
        divides = isinstance(heads, int) and heads % ranks == 0
        if method == "heads" and not divides:
            raise PlanError(
                f"cp_attention='heads' needs cp={ranks} to divide the {heads} heads that a rank has in "
                f"{node.meta.get('module') or 'the model'}. Use cp_attention='gather' or 'auto'."
            )
        if divides and method != "gather":
            accounts.append(f"Attention trades tokens for heads, and has {heads // ranks} of {heads}.")
            return _by_heads(graph, attend, ranks)
        accounts.append("Attention gathers the keys and values for its share of the queries.")
        return _by_gathering(graph, attend)

    def routed(segment: Segment) -> Segment:
        rewrite(segment.graph, route)
        return replace(segment, outputs=tuple(results(segment.graph)))

    program = program.map_segments(routed)
    return replace(program, context=(*program.context[:1], *dict.fromkeys(accounts), *program.context[1:]))


def _by_heads(graph: Graph, attend: Any, ranks: int) -> Node:
    q, k, v, *options, length = attend.args
    _, share, heads, _ = shape(q)
    given = (q, *(_with_heads_for(graph, x, ranks) for x in (k, v)))
    whole = [call(graph, ops.to_heads.default, x, length, shape(x)[_HEADS] // ranks) for x in given]
    out = item(graph, call(graph, ops.attention.default, *whole, *options), 0)
    return call(graph, ops.to_tokens.default, out, share, heads, False)


def _with_heads_for(graph: Graph, x: Node, ranks: int) -> Node:
    """KV heads, each repeated just often enough that the ranks can have equally many."""
    batch, share, groups, width = shape(x)
    if (times := ranks // math.gcd(groups, ranks)) == 1:
        return x
    apart = call(graph, aten.unsqueeze.default, x, _HEADS + 1)
    repeated = call(graph, aten.expand.default, apart, [batch, share, groups, times, width])
    return call(graph, aten.reshape.default, repeated, [batch, share, groups * times, width])


def _by_gathering(graph: Graph, attend: Any) -> Node:
    q, k, v, *options, length = attend.args
    whole = [call(graph, ops.gather_tokens.default, x, _SEQ, length, length) for x in (k, v)]
    return item(graph, call(graph, ops.share_attention.default, q, *whole, *options), 0)
