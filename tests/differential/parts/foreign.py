"""Parts with a backward of their own."""

import torch
from torch import Tensor

from tests.differential.parts.registry import WIDTH, linear, part, weight


def clip(grad):
    return (16 * grad).tanh() / 8


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it shows a gradient that is scaled, or only an addend."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return clip(grad)


def product(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).contiguous()


def clipping_operator(name):
    operator = torch.library.custom_op(f"tests::{name}", product, mutates_args=())
    operator.register_fake(lambda x, y: x.new_empty(x.shape))
    operator.register_autograd(
        lambda ctx, grad: tuple(clip(grad) * other for other in reversed(ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


# The ranks register a sharding rule for the second.
clipped_product, ruled_product = map(clipping_operator, ("clipped_product", "ruled_product"))

part("foreign", "its own backward", lambda m, x, y, s: Clipped.apply(x))
part("foreign", "a weight's own backward", lambda m, x, y, s: x * Clipped.apply(m.a), a=weight(WIDTH))
part("foreign", "an operator with a rule", lambda m, x, y, s: ruled_product(m.a(x), y.tanh()), a=linear())
part("foreign", "an operator", lambda m, x, y, s: clipped_product(m.a(x), y.tanh()), a=linear())
part(
    "foreign", "a penalty's own backward", lambda m, x, y, s: s.penalties.append(Clipped.apply(y.mean())) or x
)
