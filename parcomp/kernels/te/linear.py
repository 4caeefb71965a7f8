"""A linear layer's three GEMMs through Transformer Engine's `general_gemm(A, B)`.

That follows cuBLAS's column-major naming. In torch's terms, layout "TN" is `B @ A.T`, "NN" is `B @ A`, and
"NT" is `B.T @ A`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from parcomp import kernels
from parcomp.kernels.rows import as_matrix
from parcomp.kernels.te.check import Sample, check
from parcomp.kernels.te.library import Library, all_in, load, readable

# Of the check. No two are equal, so that a wrong layout cannot fit.
_ROWS, _DEPTH, _WIDTH = 72, 128, 96


def has_gemm(
    x: Tensor | None = None,
    weight: Tensor | None = None,
    grad: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    **_: Any,
) -> bool:
    """It would multiply fp32 in TF32, whatever torch is set to."""
    return all_in(torch.bfloat16, x, weight, grad, bias, residual)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    transposed: bool = False,
    overwrite: bool = False,
) -> Tensor:
    is_aligned = not (weight.shape[0] % 8 or weight.shape[1] % 8)
    if not (has_gemm(x, weight, None, bias, residual) and is_aligned and readable(x, weight, bias, residual)):
        return kernels.linear(x, weight, bias, residual, transposed, overwrite)
    te = load()
    _check_linear(te, x.device, bias is not None, residual is not None, transposed, overwrite)
    return _linear(te, x, weight, bias, residual, transposed, overwrite)


def linear_input_grad(grad: Tensor, weight: Tensor, transposed: bool = False) -> Tensor:
    return linear(grad, weight, transposed=not transposed)


def linear_weight_grad(
    grad: Tensor, x: Tensor, transposed: bool = False, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    is_aligned = not (grad.shape[-1] % 8 or x.shape[-1] % 8)
    if accumulate or not (has_gemm(x, grad=grad) and is_aligned and readable(grad, x, out)):
        return kernels.linear_weight_grad(grad, x, transposed, out, accumulate)
    te = load()
    _check_weight_grad(te, x.device, transposed, None if out is None else out.dtype)
    return _weight_grad(te, grad, x, transposed, out)


def linear_gated(x: Tensor, weight: Tensor, activation: str) -> Tensor:
    return kernels.gated(linear(x, weight), activation)


def linear_gated_backward_and_output(
    grad: Tensor, x: Tensor, weight: Tensor, activation: str, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    return kernels.gated_backward_and_output(grad, linear(x, weight), activation, overwrite)


def _linear(
    te: Library,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    transposed: bool,
    overwrite: bool,
) -> Tensor:
    if residual is None:
        y = x.new_empty((*x.shape[:-1], weight.shape[1 if transposed else 0]))
    else:
        y = residual if overwrite else residual.clone()
    te.general_gemm(
        weight,
        as_matrix(x),
        out_dtype=y.dtype,
        layout="NN" if transposed else "TN",
        out=as_matrix(y),
        bias=bias,
        accumulate=residual is not None,
    )
    return y


def _weight_grad(te: Library, grad: Tensor, x: Tensor, transposed: bool, out: Tensor | None) -> Tensor:
    left, right = (x, grad) if transposed else (grad, x)
    if out is None:
        out = x.new_empty((left.shape[-1], right.shape[-1]))
    te.general_gemm(as_matrix(right), as_matrix(left), out_dtype=out.dtype, layout="NT", out=out)
    return out


@functools.cache
def _check_linear(
    te: Library, device: torch.device, has_bias: bool, has_residual: bool, transposed: bool, overwrite: bool
) -> None:
    draw = Sample(torch.bfloat16)
    check(
        te,
        device,
        _linear,
        kernels.linear,
        x=draw(_ROWS, _DEPTH),
        weight=draw(*(_WIDTH, _DEPTH)[:: -1 if transposed else 1], spread=_DEPTH**-0.5),
        bias=draw(_WIDTH) if has_bias else None,
        residual=draw(_ROWS, _WIDTH) if has_residual else None,
        transposed=transposed,
        overwrite=overwrite,
    )


@functools.cache
def _check_weight_grad(te: Library, device: torch.device, transposed: bool, into: torch.dtype | None) -> None:
    draw = Sample(torch.bfloat16)
    check(
        te,
        device,
        _weight_grad,
        kernels.linear_weight_grad,
        grad=draw(_ROWS, _WIDTH),
        x=draw(_ROWS, _DEPTH),
        transposed=transposed,
        out=into and draw(*(_WIDTH, _DEPTH)[:: -1 if transposed else 1]).to(into),
    )
