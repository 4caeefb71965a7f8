"""The operators of context parallelism. The exchanges stand for methods of `runtime.context.Context`.

A dimension of tokens is whole, or this rank's share of each of its sequences. `length` is that of a whole
sequence, and `size` that of the result's dimension. Shares are padded to one length. Forward fills the
padding with a real token, so that whatever is computed from it is finite, and backward with zeros.
"""

from typing import Any

from torch import Tensor

from parcomp.ir.operators import ATTENDING, ATTENTION_OPTIONS, attention_type, define, like, ops

_ALONG = "Tensor x, int dim, SymInt length, SymInt size"


def _resized(x: Tensor, dim: int, length: int, size: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:dim], size, *x.shape[dim + 1 :]))


def _define_along(name: str, transpose: str | None = None, more: str = "") -> None:
    def derivative(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        x, dim, length = ctx.args[:3]
        return (getattr(ops, transpose or "")(grad, dim, length, x.shape[dim]),)

    define(f"{name}({_ALONG}{more}) -> Tensor", _resized, derivative if transpose else None)


_define_along("own_tokens", "pad_tokens", ", int? fill")
_define_along("pad_tokens")
_define_along("gather_tokens", "scatter_tokens")
_define_along("scatter_tokens")

define(
    "to_heads(Tensor x, SymInt length, int heads) -> Tensor",
    lambda x, length, heads: x.new_empty((x.shape[0], length, heads, x.shape[3])),
    lambda ctx, grad: (ops.to_tokens(grad, *ctx.args[0].shape[1:3], True),),
)
define(
    "to_tokens(Tensor x, SymInt share, int heads, bool is_gradient) -> Tensor",
    lambda x, share, heads, _: x.new_empty((x.shape[0], share, heads, x.shape[3])),
    lambda ctx, grad: (ops.to_heads(grad, *ctx.args[0].shape[1:3]),),
)
define("sum_shares(Tensor x) -> Tensor", like, lambda _, g: (ops.sum_shares(g),))

# Attention whose q, k and v are all shares. It has no kernel and no derivative, so a program that still held
# one would fail to compile, and could not attend to a fragment.
define(
    f"spread_attention(Tensor q, Tensor k, Tensor v, {ATTENTION_OPTIONS}, SymInt length)"
    " -> (Tensor, Tensor, Tensor)",
    attention_type,
)
define(
    f"share_attention(Tensor q, Tensor k, Tensor v, {ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    attention_type,
    lambda ctx, grad, *_: ops.share_attention_backward(grad, *ctx.args[:3], *ctx.out, *ctx.args[3:]),
)
define(
    "share_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor seed,"
    f" {ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    lambda grad, *given: tuple(like(x) for x in given[:3]),
)
ATTENDING.update((ops.spread_attention, ops.share_attention))

CONTEXT_COLLECTIVES = (ops.gather_tokens, ops.scatter_tokens, ops.to_heads, ops.to_tokens, ops.sum_shares)
CONTEXT_EXCHANGES = (*CONTEXT_COLLECTIVES, ops.own_tokens, ops.pad_tokens)
# Kernels that are told which chunks of the sequence this rank has.
TAKE_CHUNKS = (ops.share_attention, ops.share_attention_backward)
