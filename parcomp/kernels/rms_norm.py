"""RMS normalisation over the last dimension, forward and backward."""

import torch
from torch import Tensor

from parcomp.kernels.rows import as_matrix, rounded


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """`x * rstd * (offset + weight)` in `x`'s dtype, and the fp32 `rstd` of each row."""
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
    normed = x.float() * rstd[..., None]
    scaled = grad.float() * (offset + weight.float())
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd[..., None]
    if residual is not None:
        dx += residual
    dw = rounded(as_matrix(grad * normed).sum(0), weight.dtype, weight_out) if need_weight else None
    return rounded(dx, x.dtype), dw
