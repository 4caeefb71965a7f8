"""A linear layer and its three gradients, each as one GEMM or sum that writes where it is wanted."""

from typing import cast

import torch
from torch import Tensor

from parcomp.kernels.backend import runs_triton
from parcomp.kernels.rows import as_matrix, rounded
from parcomp.kernels.strips import launch_strips
from parcomp.kernels.tiled import try_tiled


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    transposed: bool = False,
    overwrite: bool = False,
) -> Tensor:
    """`x @ weight.T + bias + residual`. The weight is `[out, in]`, or `[in, out]` if `transposed`.

    With `overwrite`, the result takes the place of a contiguous `residual`, which spares addmm its copy.
    """
    rows, matrix = as_matrix(x), weight if transposed else weight.t()
    y = residual if overwrite and residual is not None else x.new_empty((*x.shape[:-1], matrix.shape[1]))
    out = as_matrix(y)
    if residual is None:
        if bias is None:
            matmul_into(out, rows, matrix)
        else:
            torch.addmm(bias, rows, matrix, out=out)
    elif bias is None and overwrite:
        matmul_into(out, rows, matrix, accumulate=True)
    elif bias is None:
        if not try_tiled(out, rows, matrix, as_matrix(residual)):
            torch.addmm(as_matrix(residual), rows, matrix, out=out)
    elif overwrite:
        matmul_into(as_matrix(y.add_(bias)), rows, matrix, accumulate=True)
    else:
        # The GEMM adds a bias for nothing, and torch's add is faster where it need not broadcast.
        torch.addmm(bias, rows, matrix, out=out)
        y.add_(residual)
    return y


def linear_input_grad(grad: Tensor, weight: Tensor, transposed: bool = False) -> Tensor:
    """The gradient of `linear` for `x`."""
    return linear(grad, weight, transposed=not transposed)


def linear_weight_grad(
    grad: Tensor, x: Tensor, transposed: bool = False, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The gradient of `linear` for its weight: in `x`'s dtype, or written or added to `out` in its own."""
    left, right = (x, grad) if transposed else (grad, x)
    if out is None:
        out = x.new_empty((left.shape[-1], right.shape[-1]))
    return matmul_into(out, as_matrix(left).t(), as_matrix(right), accumulate)


def linear_bias_grad(grad: Tensor, out: Tensor | None = None) -> Tensor:
    """The gradient of `linear` for its bias, summed in fp32: in `grad`'s dtype, or written into `out`."""
    if runs_triton(grad):
        return cast(Tensor, launch_strips((grad,), None, True, out))
    if out is not None and out.dtype == torch.float32:
        return torch.sum(as_matrix(grad), 0, dtype=torch.float32, out=out)
    return rounded(as_matrix(grad).sum(0, dtype=torch.float32), grad.dtype, out)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> Tensor:
    """Writes or adds `left @ right` to `out`, rounding only to `out`'s dtype."""
    if left.shape[1] == 0:
        return out if accumulate else out.zero_()
    if try_tiled(out, left, right, out if accumulate else None):
        return out
    if out.dtype == left.dtype:
        return out.addmm_(left, right) if accumulate else torch.mm(left, right, out=out)
    if out.is_cuda and out.dtype == torch.float32:
        if accumulate:
            return torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    # Only cuBLAS widens its output, and no GEMM narrows it.
    product = torch.mm(left.float(), right.float())
    return out.add_(product) if accumulate else out.copy_(product)
