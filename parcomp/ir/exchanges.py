"""The operators that change a value's layout. Each stands for a method of `runtime.exchange.Exchange`.

The ranks together compute one function, and the loss is the sum of what each of them adds to it. So each of
these operators is linear and its derivative is its transpose, and every other operator keeps the derivative
that it has on one device. The gradient of a whole value is then a partial one, and the other way round.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parcomp.ir.graph import arguments, packet
from parcomp.ir.operators import define, like, ops
from parcomp.ir.operators_context import CONTEXT_COLLECTIVES, CONTEXT_EXCHANGES, TAKE_CHUNKS
from parcomp.ir.operators_experts import EXPERT_COLLECTIVES, EXPERT_EXCHANGES

_PLACED = "(Tensor x, SymInt[] shape, int dim, int[][] parts) -> Tensor"  # `shape` is the result's


def _define_placed(name: str, transpose: str) -> None:
    define(
        name + _PLACED,
        lambda x, shape, dim, parts: x.new_empty(shape),
        lambda ctx, grad: (getattr(ops, transpose)(grad, ctx.args[0].shape, *ctx.args[2:]),),
    )


_define_placed("all_gather", "reduce_scatter")
_define_placed("reduce_scatter", "all_gather")
_define_placed("own_part", "pad_part")
_define_placed("pad_part", "own_part")
define("all_reduce(Tensor x) -> Tensor", like, lambda _, g: (ops.all_reduce(g),))
define("once(Tensor x) -> Tensor", like, lambda _, grad: (ops.once(grad),))

COLLECTIVES = (ops.all_gather, ops.reduce_scatter, ops.all_reduce)
EXCHANGES = (*COLLECTIVES, ops.own_part, ops.pad_part, ops.once)
GATHERS = (ops.all_gather, ops.gather_tokens)
_OF_ANY_GROUP = frozenset((*COLLECTIVES, *CONTEXT_COLLECTIVES, *EXPERT_COLLECTIVES))


def is_collective(node: Any) -> bool:
    return packet(node) in _OF_ANY_GROUP


def is_exchange(node: Any) -> bool:
    """Whether it is a method of what generated code calls `tp`, `cp` or `ep`."""
    return any(packet(node) in kind for kind in (EXCHANGES, CONTEXT_EXCHANGES, EXPERT_EXCHANGES))


def group_of(node: Any) -> str | None:
    """The ranks, "tp", "cp" or "ep", on whose cooperation or order a call depends."""
    if packet(node) in EXPERT_EXCHANGES:
        return "ep"
    if packet(node) in CONTEXT_EXCHANGES or packet(node) in TAKE_CHUNKS:
        return "cp"
    return "tp" if packet(node) in EXCHANGES or communicates(node) else None


def communicates(node: Any) -> bool:
    """The loss over a split vocabulary has collectives inside, one for each chunk of rows."""
    return is_collective(node) or (
        packet(node) is ops.linear_cross_entropy and bool(arguments(node)["vocabulary"])
    )


# Outside the compiled call a whole value has a whole gradient. These functions stand at that edge.


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Any:
        ctx.derivative = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.derivative(grads[0]), None, None


def _same(x: Tensor) -> Tensor:
    return x.view(x.shape)


def enter(x: Tensor) -> Any:
    """A whole value from outside."""
    return _Paired.apply(x, _same, ops.all_reduce)


def enter_context(x: Tensor, ranks: int) -> Any:
    """A whole value whose true gradient is needed. That is the mean of the context-parallel ranks'."""
    return _Paired.apply(x, _same, lambda grad: ops.sum_shares(grad) / ranks)


def leave(x: Tensor) -> Any:
    """A whole value that goes outside."""
    return _Paired.apply(x, _same, ops.once)


def leave_summed(x: Tensor) -> Any:
    """`leave(all_reduce(x))`, with no collective in backward."""
    return _Paired.apply(x, ops.all_reduce, _same)


def leave_gathered(x: Tensor, shape: list[Any], dim: int, parts: list[list[int]]) -> Any:
    """`leave(all_gather(x))`, with no collective in backward."""
    local = x.shape
    return _Paired.apply(
        x, lambda x: ops.all_gather(x, shape, dim, parts), lambda grad: ops.own_part(grad, local, dim, parts)
    )
