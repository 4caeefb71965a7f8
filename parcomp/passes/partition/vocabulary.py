"""One rank's embedding and loss, where each rank holds a range of the vocabulary."""

from torch.fx import Node

from parcomp.ir.graph import arguments, aten, operands
from parcomp.ir.layout import Layout, Rows
from parcomp.ir.operators import ops
from parcomp.passes.partition.strategy import Local, Strategy
from parcomp.runtime.cuts import Cut, Split


def _of_weight(node: Node, strategy: Strategy) -> Layout:
    return strategy.inputs[operands(node).index(arguments(node)["weight"])]


def _vocabulary(node: Node, strategy: Strategy) -> Cut | None:
    layout = _of_weight(node, strategy)
    return layout.cut if isinstance(layout, Split) and layout.dim == 0 else None


def has_one_range(node: Node, strategy: Strategy) -> bool:
    if (cut := _vocabulary(node, strategy)) is None:
        return not isinstance(_of_weight(node, strategy), Rows)
    return all(len(ranges) == 1 for ranges in cut.parts)


def suits_embedding(node: Node, strategy: Strategy) -> bool:
    """A gradient that is scaled by each token's count needs all tokens, as they are."""
    return has_one_range(node, strategy) and not arguments(node)["scale_grad_by_freq"]


def embedding(local: Local) -> Node:
    """Zeros for the tokens of other ranks, so that the ranks' results add up to the embedding."""
    if (cut := _vocabulary(local.node, local.strategy)) is None:
        return local.unchanged()
    ((start, stop),), (weight, ids), call = cut.parts[local.rank], local.args[:2], local.call
    known = call(aten.eq.Tensor, call(aten.clamp.default, ids, 0, cut.size - 1), ids)
    call(aten._assert_async.msg, call(aten.all.default, known), f"a token is outside [0, {cut.size})")
    shifted = call(aten.sub.Tensor, ids, start)
    own = call(aten.clamp.default, shifted, 0, stop - start - 1)
    padding = arguments(local.node)["padding_idx"]
    found = call(aten.embedding.default, weight, own, padding - start if start <= padding < stop else -1)
    foreign = call(aten.unsqueeze.default, call(aten.ne.Tensor, own, shifted), -1)
    return call(aten.masked_fill.Scalar, found, foreign, 0.0)


def loss(local: Local) -> Node:
    cut = _vocabulary(local.node, local.strategy)
    assert cut is not None
    vocabulary = [cut.parts[local.rank][0][0], cut.size, max(cut.lengths)]
    return local.call(ops.linear_cross_entropy.default, *local.args[:-1], vocabulary)
