"""RMS normalisation over the last dimension, forward and backward."""

import torch
from torch import Tensor

from parcomp.kernels.backend import runs_triton
from parcomp.kernels.norm_backward import launch_backward
from parcomp.kernels.norm_forward import launch_forward
from parcomp.kernels.rows import as_matrix, rounded


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float = 0.0, add_to_input: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`x * rstd * (offset + weight)` in `x`'s dtype, and the fp32 `rstd` of each row.

    `add_to_input` is first added, in place, to a contiguous `x`.
    """
    if runs_triton(x):
        return launch_forward(x, add_to_input, weight, None, eps, offset)
    if add_to_input is not None:
        x.add_(add_to_input)
    rstd = torch.rsqrt(x.float().square().mean(-1) + eps).contiguous()
    return rounded(x.float() * rstd[..., None] * (offset + weight.float()), x.dtype), rstd


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    offset: float,
    need_weight: bool,
    residual: Tensor | None = None,
    weight_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradient for `x`, plus `residual`, and that for the weight, in `weight_out` if given."""
    return _backward(grad, x, weight, rstd, offset, need_weight, residual, weight_out, None)


def rms_norm_backward_and_output(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    offset: float,
    need_weight: bool,
    residual: Tensor | None = None,
    weight_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`rms_norm_backward`, and in the same pass the rows that `rms_norm` gave."""
    y = x.new_empty(x.shape)
    return *_backward(grad, x, weight, rstd, offset, need_weight, residual, weight_out, y), y


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    offset: float,
    need_weight: bool,
    residual: Tensor | None,
    weight_out: Tensor | None,
    y: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if runs_triton(x):
        dw = (weight.new_empty(weight.shape) if weight_out is None else weight_out) if need_weight else None
        return launch_backward(grad, x, weight, None, rstd, offset, residual, dw, None, y), dw
    normed = x.float() * rstd[..., None]
    if y is not None:
        y.copy_(normed * (offset + weight.float()))
    scaled = grad.float() * (offset + weight.float())
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd[..., None]
    if residual is not None:
        dx += residual
    dw = rounded(as_matrix(grad * normed).sum(0), weight.dtype, weight_out) if need_weight else None
    return rounded(dx, x.dtype), dw
