"""Sorts tokens by expert, and sums their rows again. Each direction only gathers, so none needs an atomic.

A token has a slot for each of its experts. `order` lists the slots as they are sorted, and `places`, which is
[tokens, slots of one token], says where each slot went.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.rows import ceil_div, load_fp32, power_of_two, strided_rows, tile_rows

TILE = 2048
WARPS = 4


@jit(do_not_specialize=["rows"])
def permute_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tile_rows(tl.program_id(0), ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    token = tl.load(order + row, row < rows, other=0) // EACH
    tl.store(out + row * WIDTH + column, tl.load(x + token * x_stride + column, inside), inside)


@jit(do_not_specialize=["rows"])
def unpermute_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tile_rows(tl.program_id(0), ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for slot in tl.static_range(EACH):
        place = tl.load(places + row * EACH + slot, row < rows, other=0)
        total += load_fp32(x + place * x_stride + column, inside)
    tl.store(out + row * WIDTH + column, total, inside)


def _launch(kernel: Any, x: Tensor, index: Tensor, each: int) -> Tensor:
    rows, width = len(index), x.shape[1]
    out, block = x.new_empty((rows, width)), min(power_of_two(width), TILE)
    if out.numel():
        grid = ceil_div(rows, TILE // block), ceil_div(width, block)
        given = *strided_rows(x), index.contiguous(), out, rows
        kernel[grid](*given, each, width, block, TILE // block, num_warps=WARPS)
    return out


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """From each token's experts: `order`, `places`, and where each expert's rows end. Nothing waits."""
    keys, order = choices.flatten().int().sort(stable=True)
    numbers = torch.arange(experts + 1, dtype=torch.int32, device=choices.device)
    edges = torch.searchsorted(keys, numbers, out_int32=True)
    torch.ops.aten._assert_async.msg(
        edges[-1] - edges[0] == len(keys), f"a router chose an expert outside 0 to {experts - 1}"
    )
    return order, inverse(order).view(choices.shape), edges[1:].clone()


def permute(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """For each sorted slot, its token's row."""
    each = places.shape[1]
    return _launch(permute_kernel, x, order, each) if runs_triton(x) else x[order // each].contiguous()


def unpermute(rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum in fp32 of its slots' rows. It and `permute` are each other's derivative."""
    if runs_triton(rows):
        return _launch(unpermute_kernel, rows, places, places.shape[1])
    return rows[places].sum(1, dtype=torch.float32).to(rows.dtype).contiguous()


def reorder(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    """The rows or numbers of `x` in another order. With the two indices swapped, it is the way back."""
    if x.ndim == 2 and runs_triton(x):
        return _launch(permute_kernel, x, order.flatten(), 1)
    return x.index_select(0, order.flatten())
