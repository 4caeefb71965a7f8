"""parcomp's own operators: their types and derivatives.

Each stands for the function of the same name in `parcomp.kernels`, which generated code calls directly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from parcomp.ir.graph import arguments, packet, schema

ops: Any = torch.ops.parcomp
_library = torch.library.Library("parcomp", "DEF")


def define(
    schema: str,
    result: Callable[..., Any],
    derivative: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """`derivative` takes the context, with the call's `args` and `out` on it, and the results' gradients."""
    name = f"parcomp::{schema.split('(')[0]}"
    _library.define(schema, tags=tags)
    torch.library.register_fake(name, result, lib=_library)
    if derivative is None:
        return

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Only ever traced, on fake tensors, so nothing is pinned by keeping them all.
        ctx.args, ctx.out = inputs, output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = derivative(ctx, *grads)
        return (*found, *[None] * (len(ctx.args) - len(found)))

    torch.library.register_autograd(name, backward, setup_context=remember, lib=_library)


def like(x: Tensor, *_: Any) -> Tensor:
    """The type of a result that has the shape and dtype of the first argument."""
    return x.new_empty(x.shape)


def _with_width(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _linear_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, residual, transposed = ctx.args
    return (
        ops.linear_input_grad(grad, weight, transposed),
        ops.linear_weight_grad(grad, x, transposed),
        None if bias is None else ops.linear_bias_grad(grad),
        None if residual is None else grad,
    )


define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, bool transposed) -> Tensor",
    lambda x, weight, bias, residual, transposed: _with_width(x, weight.shape[1 if transposed else 0]),
    _linear_derivative,
)
define(
    "linear_input_grad(Tensor grad, Tensor weight, bool transposed) -> Tensor",
    lambda grad, weight, transposed: _with_width(grad, weight.shape[0 if transposed else 1]),
)
define(
    "linear_weight_grad(Tensor grad, Tensor x, bool transposed) -> Tensor",
    lambda grad, x, transposed: x.new_empty((grad.shape[-1], x.shape[-1])[:: -1 if transposed else 1]),
)
define("linear_bias_grad(Tensor grad) -> Tensor", lambda grad: grad.new_empty(grad.shape[-1]))


def _rms_norm_derivative(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
    x, weight, _eps, offset = ctx.args
    return ops.rms_norm_backward(grad, x, weight, ctx.out[1], offset, ctx.needs_input_grad[1], None)


def _layer_norm_derivative(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
    x, weight, bias, _eps = ctx.args
    need_weight = any(ctx.needs_input_grad[1:3])
    dx, dw, db = ops.layer_norm_backward(grad, x, weight, *ctx.out[1:], need_weight, bias, None)
    return dx, dw, None if bias is None else db


define(
    "rms_norm(Tensor x, Tensor weight, float eps, float offset) -> (Tensor, Tensor)",
    lambda x, *_: (like(x), per_row(x)),
    _rms_norm_derivative,
)
define(
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor rstd, float offset, bool need_weight,"
    " Tensor? residual) -> (Tensor, Tensor)",
    lambda grad, x, weight, *_: (like(x), like(weight)),
)
define(
    "layer_norm(Tensor x, Tensor weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
    lambda x, *_: (like(x), per_row(x), per_row(x)),
    _layer_norm_derivative,
)
define(  # The bias is read only where the kernel gives the output as well.
    "layer_norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor mean, Tensor rstd, bool need_weight,"
    " Tensor? bias, Tensor? residual) -> (Tensor, Tensor, Tensor)",
    lambda grad, x, weight, *_: (like(x), like(weight), like(weight)),
)


def _split_heads(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    return tuple(qkv.new_empty((*qkv.shape[:2], n, cos.shape[-1])) for n in (heads, kv_heads, kv_heads))


define(
    "rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    like,
    lambda ctx, grad: (ops.rotary_backward(grad, *ctx.args[1:]),),
)
define("rotary_backward(Tensor grad, Tensor cos, Tensor sin) -> Tensor", like)
define(
    "split_rotary(Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads) -> (Tensor, Tensor, Tensor)",
    _split_heads,
    lambda ctx, *grads: (ops.split_rotary_backward(*grads, *ctx.args[1:3]),),
)
define(
    "split_rotary_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor cos, Tensor sin) -> Tensor",
    lambda q, k, *_: q.new_empty((*q.shape[:2], (q.shape[2] + 2 * k.shape[2]) * q.shape[3])),
)

define(
    "gated(Tensor gate_up, str activation) -> Tensor",
    lambda gate_up, _: _with_width(gate_up, gate_up.shape[-1] // 2),
    lambda ctx, grad: (ops.gated_backward(grad, *ctx.args),),
)
define("gated_backward(Tensor grad, Tensor gate_up, str activation) -> Tensor", lambda _, x, a: like(x))
define(
    "gated_pair(Tensor gate, Tensor up, str activation) -> Tensor",
    lambda gate, *_: like(gate),
    lambda ctx, grad: ops.gated_pair_backward(grad, *ctx.args),
)
define(
    "gated_pair_backward(Tensor grad, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    lambda _, gate, up, activation: (like(gate), like(up)),
)

ATTENTION_OPTIONS = "Tensor? mask, bool causal, int window, float scale, float softcap, float dropout"


def _attention_mask_type(padding: Tensor | None, documents: Tensor | None) -> Tensor:
    given = documents if padding is None else padding
    assert given is not None
    return given.new_empty(given.shape, dtype=torch.int32)


def attention_type(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return like(q), per_row(q), q.new_empty((), dtype=torch.int64)


define("attention_mask(Tensor? padding, Tensor? documents) -> Tensor", _attention_mask_type)
define(
    f"attention(Tensor q, Tensor k, Tensor v, {ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    attention_type,
    lambda ctx, grad, *_: ops.attention_backward(grad, *ctx.args[:3], *ctx.out, *ctx.args[3:]),
)
define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor seed,"
    f" {ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    lambda grad, q, k, v, *_: (like(q), like(k), like(v)),
)


def _loss_type(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    total, count, dw, db = (x.new_empty(s, dtype=torch.float32) for s in ((), (), weight.shape, len(weight)))
    return total, count, like(x), dw, db


def _loss_derivative(ctx: Any, grad: Tensor, *_: Tensor) -> list[Tensor | None]:
    # With no labelled token the loss was divided by zero, and the gradient is zero all the same.
    scale = grad.masked_fill(ctx.out[1] == 0, 0.0)
    pairs = zip(ctx.args[:3], ctx.out[2:], strict=True)
    return [None if arg is None else ops.scale_gradient(kept, scale, arg.dtype) for arg, kept in pairs]


define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor labels, int ignore_index,"
    " bool need_input, bool need_weight, float scale, float softcap, int[]? vocabulary)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _loss_type,
    _loss_derivative,
)
define(
    "scale_gradient(Tensor gradient, Tensor scale, ScalarType dtype) -> Tensor",
    lambda gradient, scale, dtype: gradient.new_empty(gradient.shape, dtype=dtype),
)
define(
    "opaque_backward(Tensor grad, Tensor[] inputs, int[] wanted, str operator) -> Tensor[]",
    lambda grad, inputs, wanted, operator: [like(inputs[i]) for i in wanted],
)

# The argument through which an operator writes a result straight into the gradient buffer.
DESTINATIONS = {
    (ops.linear_weight_grad, 0): "out",
    (ops.linear_bias_grad, 0): "out",
    (ops.scale_gradient, 0): "out",
    (ops.rms_norm_backward, 1): "weight_out",
    (ops.layer_norm_backward, 1): "weight_out",
    (ops.layer_norm_backward, 2): "bias_out",
}
# The arguments that a kernel may destroy when it is told to `overwrite`.
OVERWRITABLE = {
    ops.linear: ("residual",),
    ops.split_rotary: ("qkv",),
    ops.gated_backward: ("grad", "gate_up"),
}
# The forms of attention. Each begins with the arguments of the first.
ATTENDING = {ops.attention}
# Kernels that take `add_to_input`.
ADD_TO_INPUT = (ops.rms_norm, ops.layer_norm)
# Derivatives with a kernel `<name>_and_output`, whose last result is the forward operator's first.
GIVES_OUTPUT = {
    ops.gated: ops.gated_backward,
    ops.rms_norm: ops.rms_norm_backward,
    ops.layer_norm: ops.layer_norm_backward,
}


def is_kernel(node: Node) -> bool:
    return schema(node) is not None and bool(schema(node).name.startswith("parcomp::"))


def is_random(node: Node) -> bool:
    if packet(node) in ATTENDING:
        return bool(arguments(node)["dropout"] > 0)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
