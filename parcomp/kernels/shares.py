"""A sum over rows whose addends come from several programs, taken in a fixed order."""

from __future__ import annotations

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, tl
from parcomp.kernels.rows import ceil_div, load_fp32, tile_rows

# The rows and the 64 bytes of columns that a program adds at a time.
ROWS, BLOCK = 256, 16


@jit(do_not_specialize=["rows"])
def sum_shares_kernel(
    shares: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    tile = 0
    while tile * ROWS < rows:
        row = tile_rows(tile, ROWS)
        total += load_fp32(shares + row * WIDTH + column, (row < rows) & (column < WIDTH))
        tile += 1
    tl.store(out + column * out_stride, tl.sum(total, 0, keep_dims=True), column < WIDTH)


def sum_shares(shares: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """The sum of the rows of a contiguous fp32 matrix: in `dtype`, or written into `out`."""
    rows, width = shares.shape
    if out is None:
        out = shares.new_empty(width, dtype=dtype)
    if width:
        sum_shares_kernel[(ceil_div(width, BLOCK),)](shares, out, out.stride(0), rows, width, BLOCK, ROWS)
    return out
