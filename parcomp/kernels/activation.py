"""An activation with no gate. Its backward also gives what the linears on either side of it need."""

from __future__ import annotations

from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.gated import ACTIVATIONS, check_activation, opening
from parcomp.kernels.rows import ceil_div, load_fp32, rounded
from parcomp.kernels.strips import launch_strips, row_sum

BLOCK = 2048


@jit(do_not_specialize=["rows"])
def activation_kernel(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # As a multiple of the width, the bound leaves accesses wide.
    inside = index < rows.to(tl.int64) * WIDTH
    value = load_fp32(x + index, inside)
    s, _ = opening(value, ACTIVATION)
    tl.store(y + index, value * s, inside)


def activation(x: Tensor, kind: str) -> Tensor:
    """SiLU, or GELU in either form."""
    check_activation(kind)
    if not runs_triton(x):
        function, _, options = ACTIVATIONS[kind]
        return rounded(function(x.float(), **options), x.dtype)
    y, size, width = x.new_empty(x.shape), x.numel(), x.shape[-1]
    if size:
        activation_kernel[(ceil_div(size, BLOCK),)](x.contiguous(), y, size // width, kind, width, BLOCK)
    return y


def activation_backward(
    grad: Tensor,
    x: Tensor,
    kind: str,
    need_bias: bool = False,
    overwrite: bool = False,
    bias_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradient for `x`, and for a bias that was added to its rows, in `bias_out` if given.

    With `overwrite` the first replaces a contiguous `grad`.
    """
    return _backward(grad, x, kind, need_bias, overwrite, bias_out, None)


def activation_backward_and_output(
    grad: Tensor,
    x: Tensor,
    kind: str,
    need_bias: bool = False,
    overwrite: bool = False,
    bias_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`activation_backward` and `activation` in one pass. With `overwrite` the last replaces `x` too."""
    y = x if overwrite else x.new_empty(x.shape)
    return *_backward(grad, x, kind, need_bias, overwrite, bias_out, y), y


def _backward(
    grad: Tensor,
    x: Tensor,
    kind: str,
    need_bias: bool,
    overwrite: bool,
    bias_out: Tensor | None,
    y: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    check_activation(kind)
    dx = grad if overwrite else x.new_empty(x.shape)
    if runs_triton(x):
        return dx, launch_strips((grad,), dx, need_bias, bias_out, x=x.contiguous(), y=y, activation=kind)
    function, derivative, options = ACTIVATIONS[kind]
    result = derivative(grad.float(), x.float(), **options)
    if y is not None:
        y.copy_(function(x.float(), **options))
    return dx.copy_(result), row_sum(result, x.dtype, need_bias, bias_out)
