"""The backward kernels of both norms.

A fixed number of programs walk the rows, each summing its share of the weight's gradient in registers, and
a second kernel adds the shares in a fixed order. With no atomics, every run gives the same bits.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, tl
from parcomp.kernels.norm_forward import grouped_rows, row_starts, tiling
from parcomp.kernels.rows import ceil_div, load_fp32, power_of_two, strided_rows, tile_rows
from parcomp.kernels.shares import sum_shares_kernel

TILE = 2048
PER_THREAD = 16
WARPS_PER_PROCESSOR = 16
SUM_TILE = 4096


@jit
def _load_normed(
    pointers: tl.tensor, means: tl.tensor, rstd: tl.tensor, row: tl.tensor, live: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    values = load_fp32(pointers, inside)
    if means is not None:
        values = tl.where(inside, values - load_fp32(means + row, live), 0.0)
    return values * rstd


@jit
def wide_row_sums_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_group_stride: tl.tensor,
    x_group: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row_sums: tl.tensor,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The two sums along a row that its gradient needs, for rows that no one program can hold."""
    row = tl.program_id(0).to(tl.int64)
    x = row_starts(x, x_group_stride, x_group, x_stride, row)
    rstd = tl.load(rstds + row)
    along, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        scaled = load_fp32(grad + row * grad_stride + column, inside)
        scaled *= offset + load_fp32(weight + column, inside)
        along += scaled * _load_normed(x + column, means, rstd, row, True, inside)
        total += scaled
    tl.store(row_sums + 2 * row, tl.sum(along))
    tl.store(row_sums + 2 * row + 1, tl.sum(total))


@jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_group_stride: tl.tensor,
    x_group: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row_sums: tl.tensor,
    offset: float,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    dx: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    dw_shares: tl.tensor,
    db_shares: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scale = offset + load_fp32(weight + column, column < WIDTH)
    shift = 0.0 if bias is None else load_fp32(bias + column, column < WIDTH)
    dw, db = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    tile = tl.program_id(0).to(tl.int64)
    while tile * ROWS < rows:
        row = tile_rows(tile, ROWS)
        live = row < rows
        inside = live & (column < WIDTH)
        # Every load comes before the sums, whose barriers would otherwise hold the later ones back.
        rstd = load_fp32(rstds + row, live)
        dy = load_fp32(grad + row * grad_stride + column, inside)
        if residual is not None:
            skipped = load_fp32(residual + row * residual_stride + column, inside)
        starts = row_starts(x, x_group_stride, x_group, x_stride, row)
        normed = _load_normed(starts + column, means, rstd, row, live, inside)
        scaled = dy * scale
        if row_sums is None:
            along = tl.sum(scaled * normed, 1, keep_dims=True)
            total = tl.sum(scaled, 1, keep_dims=True)
        else:
            along = load_fp32(row_sums + 2 * row, live)
            total = load_fp32(row_sums + 2 * row + 1, live)
        result = scaled - normed * (along / WIDTH)
        if means is not None:
            result -= total / WIDTH
        result *= rstd
        if residual is not None:
            result += skipped
        tl.store(dx + row * WIDTH + column, result, inside)
        if y is not None:
            tl.store(y + row * WIDTH + column, normed * scale + shift, inside)
        dw += dy * normed
        db += dy
        tile += tl.num_programs(0)
    share = tl.program_id(0).to(tl.int64) * WIDTH + column
    if dw_shares is not None:
        tl.store(dw_shares + share, tl.sum(dw, 0, keep_dims=True), column < WIDTH)
    if db_shares is not None:
        tl.store(db_shares + share, tl.sum(db, 0, keep_dims=True), column < WIDTH)


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def launch_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    offset: float,
    residual: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    y: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The gradient for `x` plus `residual`. It fills those given of `dw`, `db` and `y`, which has `bias`."""
    rows, width, processors = rstd.numel(), x.shape[-1], _processors(x.device)
    options = tiling(width, TILE, PER_THREAD)
    blocks, programs = ceil_div(width, options["BLOCK"]), ceil_div(rows, options["ROWS"])
    if dw is not None:
        resident = processors * WARPS_PER_PROCESSOR // (options["num_warps"] * blocks)
        programs = min(programs, max(resident, 1))
    dx = x.new_empty(x.shape)
    dw_shares = None if dw is None else rstd.new_empty((programs, width))
    db_shares = None if db is None else rstd.new_empty((programs, width))
    if rows:
        row_sums = rstd.new_empty((rows, 2)) if blocks > 1 else None
        mean = None if mean is None else mean.contiguous()
        bias = None if bias is None else bias.contiguous()
        inputs = (*strided_rows(grad), *grouped_rows(x), weight.contiguous(), mean, rstd.contiguous())
        if row_sums is not None:
            wide_row_sums_kernel[(rows,)](*inputs, row_sums, float(offset), **options)
        skipped = (None, 0) if residual is None else strided_rows(residual)
        norm_backward_kernel[(programs, blocks)](
            *inputs, row_sums, float(offset), *skipped, dx, y, bias, dw_shares, db_shares, rows, **options
        )
    # Columns are spread over the processors, but no thinner than 64 bytes.
    block = min(max(power_of_two(width // (2 * processors)), 16), SUM_TILE)
    for shares, out in ((dw_shares, dw), (db_shares, db)):
        if out is not None:
            grid = (ceil_div(width, block),)
            sum_shares_kernel[grid](shares, out, out.stride(0), programs, width, block, SUM_TILE // block)
    return dx
