"""Operators that each stand for a chain of passes over memory, and the embedding's gradient."""

from typing import Any

import torch
from torch import Tensor

from parcomp.ir.graph import aten
from parcomp.ir.operators import DESTINATIONS, GIVES_OUTPUT, OVERWRITABLE, define, like, ops, per_row


def _with_bias(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return like(grad), grad.new_empty(grad.shape[-1])


define(
    "activation(Tensor x, str kind) -> Tensor",
    like,
    lambda ctx, grad: ops.activation_backward(grad, *ctx.args, False)[:1],
)
define("activation_backward(Tensor grad, Tensor x, str kind, bool need_bias) -> (Tensor, Tensor)", _with_bias)
define(
    "dropout_add(Tensor x, Tensor residual, float rate) -> (Tensor, Tensor)",
    lambda x, *_: (like(x), x.new_empty(x.shape, dtype=torch.bool)),
    lambda ctx, grad, _: (ops.dropout_backward(grad, ctx.out[1], ctx.args[2], False)[0], grad),
    tags=(torch.Tag.nondeterministic_seeded,),
)
define(
    "dropout_backward(Tensor grad, Tensor kept, float rate, bool need_bias) -> (Tensor, Tensor)", _with_bias
)
define(
    "join_gradients(Tensor[] parts) -> (Tensor, Tensor)",
    lambda parts: _with_bias(parts[0].new_empty((*parts[0].shape[:-1], sum(x.shape[-1] for x in parts)))),
)


def _norm_add_derivative(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
    x, weight, _residual, _eps, offset = ctx.args
    return *ops.rms_norm_backward(grad, x, weight, ctx.out[1], offset, ctx.needs_input_grad[1], None), grad


define(
    "rms_norm_add(Tensor x, Tensor weight, Tensor residual, float eps, float offset) -> (Tensor, Tensor)",
    lambda x, *_: (like(x), per_row(x)),
    _norm_add_derivative,
)

_NORM_ROTARY = "Tensor qkv, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin"
define(
    f"norm_rotary({_NORM_ROTARY}, int heads, int kv_heads, float eps, float offset) -> (Tensor, Tensor)",
    lambda qkv, weight, *rest: tuple(qkv.new_empty((*qkv.shape[:2], n, *weight.shape)) for n in rest[3:5]),
)
define(
    f"norm_rotary_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, {_NORM_ROTARY}, float eps,"
    " float offset, bool need_weights) -> (Tensor, Tensor, Tensor)",
    lambda *given: tuple(like(x) for x in given[3:6]),
)
define(
    "embedding_grad(Tensor grad, Tensor tokens, int size, int padding) -> Tensor",
    lambda grad, tokens, size, padding: grad.new_empty((size, grad.shape[-1])),
)

DESTINATIONS[ops.activation_backward, 1] = "bias_out"
DESTINATIONS[ops.dropout_backward, 1] = "bias_out"
DESTINATIONS[ops.join_gradients, 1] = "bias_out"
DESTINATIONS[ops.norm_rotary_backward, 1] = "q_weight_out"
DESTINATIONS[ops.norm_rotary_backward, 2] = "k_weight_out"
DESTINATIONS[ops.embedding_grad, 0] = "out"
OVERWRITABLE[ops.activation_backward] = ("grad", "x")
GIVES_OUTPUT[ops.activation] = ops.activation_backward
# Kernels that add to their destination when they are told to `accumulate`.
ACCUMULATING = (ops.embedding_grad, ops.linear_weight_grad)


# The functions below are calls of a graph until it is differentiated, which leaves only what they call.


class _NormRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        qkv, weight, _, _, _, heads, kv_heads, _, _ = ctx.args = args
        by_head = qkv.view(*qkv.shape[:2], heads + 2 * kv_heads, *weight.shape)
        return *ops.norm_rotary(*args), by_head[:, :, heads + kv_heads : heads + 2 * kv_heads]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        found = ops.norm_rotary_backward(*grads, *ctx.args[:5], *ctx.args[7:], any(ctx.needs_input_grad[1:3]))
        return *found, *[None] * 6


def split_norm_rotary(*args: Any) -> Any:
    """`norm_rotary`, and v as a view. One kernel puts the gradients of all three back into one tensor."""
    return _NormRotary.apply(*args)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int) -> Any:
        ctx.args = tokens, len(weight), padding
        return aten.embedding(weight, tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ops.embedding_grad(grads[0], *ctx.args), None, None


def embedding(weight: Tensor, tokens: Tensor, padding: int) -> Any:
    """torch's lookup, with `embedding_grad` for its derivative."""
    return _Embedding.apply(weight, tokens, padding)
