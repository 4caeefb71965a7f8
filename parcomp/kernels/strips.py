"""The elementwise step of backward that gives a linear its gradient, and in the same pass that of its bias.

A program walks down a strip of rows and sums its columns in registers. The strips' sums are then added in a
fixed order, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.gated import opening
from parcomp.kernels.rows import as_matrix, ceil_div, load_fp32, rounded, strided_rows, tile_rows
from parcomp.kernels.shares import sum_shares

# A strip is TILES tiles of ROWS by BLOCK.
TILES, ROWS, BLOCK = 4, 16, 128
WARPS = 4


@jit(do_not_specialize=["rows"])
def strip_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    kept: tl.tensor,
    scale: float,
    x: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    dx_start: tl.tensor,
    dx_width: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    strip = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        row = tile_rows(strip * TILES + tile, ROWS)
        inside = (row < rows) & (column < WIDTH)
        result = load_fp32(grad + row * grad_stride + column, inside)
        if kept is not None:
            result *= tl.where(tl.load(kept + row * WIDTH + column, inside, other=0), scale, 0.0)
        if x is not None:
            value = load_fp32(x + row * WIDTH + column, inside)
            s, slope = opening(value, ACTIVATION)
            result *= s + value * slope
            if y is not None:
                tl.store(y + row * WIDTH + column, value * s, inside)
        if dx is not None:
            tl.store(dx + row * dx_width + dx_start + column, result, inside)
        total += result
    if shares is not None:
        shares += strip.to(tl.int64) * dx_width + dx_start
        tl.store(shares + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


def launch_strips(
    grads: Sequence[Tensor],
    dx: Tensor | None,
    need_bias: bool,
    bias_out: Tensor | None,
    kept: Tensor | None = None,
    scale: float = 1.0,
    x: Tensor | None = None,
    y: Tensor | None = None,
    activation: str = "",
) -> Tensor | None:
    """Lays `grads` side by side, in `dx` if given, and returns the sum of those rows if that is needed.

    A single gradient may be multiplied by `kept * scale`, or by the activation's slope at `x`, whose value
    there goes to `y`. All but `grads` are contiguous. `dx` may lie on the gradient, and `y` on `x`.
    """
    first = grads[0] if dx is None else dx
    whole, rows = sum(grad.shape[-1] for grad in grads), first.shape[:-1].numel()
    strips = ceil_div(rows, TILES * ROWS)
    shares = first.new_empty((strips, whole), dtype=torch.float32) if need_bias else None
    start = 0
    for grad in grads:
        width = grad.shape[-1]
        if rows and width:
            placed = dx, shares, start, whole, rows
            strip_kernel[(strips * ceil_div(width, BLOCK),)](
                *strided_rows(grad),
                kept,
                scale,
                x,
                y,
                *placed,
                activation,
                width,
                TILES,
                ROWS,
                BLOCK,
                num_warps=WARPS,
            )
        start += width
    return None if shares is None else sum_shares(shares, first.dtype, bias_out)


def row_sum(value: Tensor, dtype: torch.dtype, need_bias: bool, bias_out: Tensor | None) -> Tensor | None:
    """What `launch_strips` returns, for the twins."""
    return rounded(as_matrix(value).sum(0, dtype=torch.float32), dtype, bias_out) if need_bias else None


def join_gradients(parts: Sequence[Tensor], bias_out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The parts concatenated along the last dimension, and the sum of those rows, in `bias_out` if given."""
    first = parts[0]
    if runs_triton(first):
        whole = first.new_empty((*first.shape[:-1], sum(part.shape[-1] for part in parts)))
        return whole, launch_strips(parts, whole, True, bias_out)
    whole = torch.cat(list(parts), -1).contiguous()
    return whole, row_sum(whole, whole.dtype, True, bias_out)
