"""The gate between an expert's two GEMMs, with each row multiplied by its router's weight.

The second GEMM is linear, so the weight may come before it. Backward then needs none of that GEMM's results.
"""

from __future__ import annotations

from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.gated import gated, gated_backward_and_output, opening
from parcomp.kernels.rows import ceil_div, load_fp32, power_of_two, strided_rows, tile_rows

TILE = 1024
NARROWEST = 256
WARPS = 4


@jit(do_not_specialize=["rows"])
def gated_rows_kernel(
    gate_up: tl.tensor,
    gate_up_stride: tl.tensor,
    scales: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    y: tl.tensor,
    dgate_up: tl.tensor,
    dscales: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Forward without `grad`. A program has whole rows, since a scale's gradient is a sum over one."""
    row = tile_rows(tl.program_id(0), ROWS)
    scale = load_fp32(scales + row, row < rows)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < WIDTH)
        g = load_fp32(gate_up + row * gate_up_stride + column, inside)
        u = load_fp32(gate_up + row * gate_up_stride + WIDTH + column, inside)
        s, slope = opening(g, ACTIVATION)
        if y is not None:
            tl.store(y + row * WIDTH + column, g * s * u * scale, inside)
        if grad is not None:
            dy = load_fp32(grad + row * grad_stride + column, inside)
            total += dy * g * s * u
            tl.store(dgate_up + row * 2 * WIDTH + column, dy * scale * u * (s + g * slope), inside)
            tl.store(dgate_up + row * 2 * WIDTH + WIDTH + column, dy * scale * g * s, inside)
    if grad is not None:
        tl.store(dscales + row, tl.sum(total, 1, keep_dims=True), row < rows)


def _launch(
    gate_up: Tensor, scales: Tensor, grad: Tensor | None, activation: str, *results: Tensor | None
) -> None:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    # The largest block that leaves no part of the last one idle.
    block = min(power_of_two(width), TILE, max(width & -width, NARROWEST))
    if rows:
        gated_rows_kernel[(ceil_div(rows, TILE // block),)](
            *strided_rows(gate_up),
            scales.contiguous(),
            *((None, 0) if grad is None else strided_rows(grad)),
            *results,
            *(rows, activation, width, block, TILE // block),
            num_warps=WARPS,
        )


def gated_rows(gate_up: Tensor, scales: Tensor, activation: str) -> Tensor:
    """`gated` of a matrix, times one number for each row."""
    y = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    if not runs_triton(gate_up):
        return y.copy_(gated(gate_up.float(), activation) * scales[:, None])
    _launch(gate_up, scales, None, activation, y, None, None)
    return y


def _backward(
    y: Tensor | None, grad: Tensor, gate_up: Tensor, scales: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    dgate_up, dscales = gate_up.new_empty(gate_up.shape), scales.new_empty(scales.shape)
    if runs_triton(gate_up):
        _launch(gate_up, scales, grad, activation, y, dgate_up, dscales)
        return dgate_up, dscales
    wide, plain = gated_backward_and_output(grad.float() * scales[:, None], gate_up.float(), activation)
    if y is not None:
        y.copy_(plain * scales[:, None])
    return dgate_up.copy_(wide), dscales.copy_((plain * grad).sum(1))


def gated_rows_backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradients of `gated_rows` for `gate_up` and for the scales."""
    return _backward(None, grad, gate_up, scales, activation)


def gated_rows_backward_and_output(
    grad: Tensor, gate_up: Tensor, scales: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`gated_rows_backward` and `gated_rows` in one pass."""
    y = gate_up.new_empty(grad.shape)
    return *_backward(y, grad, gate_up, scales, activation), y
