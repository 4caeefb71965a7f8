"""Sees a tensor as the rows of its last dimension, which is how every kernel here reads it.

Widths are compile-time constants, since a model has few. Row counts are never specialised, so a new batch
size or length compiles nothing. Row indices are 64-bit, and rows lie along the grid's first axis, the only
one that may pass 65,535. A kernel's sizes and strides are annotated `tl.tensor`: to Triton, `int` is 32 bits.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, tl


def as_matrix(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[rows, width]`, without a copy where one stride steps through the rows."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if the elements of a row are not adjacent."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def strided_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Where a kernel finds the first row, and the stride to the next. Copies only if there is none."""
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    matrix = dense_rows(as_matrix(tensor))
    return matrix, matrix.stride(0)


def rounded(value: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """A fresh value as a contiguous result in `dtype`, or written into `out` in that tensor's dtype."""
    return value.to(dtype).contiguous() if out is None else out.copy_(value)


# Triton's own cdiv and next_power_of_2 take microseconds a call, which small models feel.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


@jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a tile, as a column of 64-bit indices."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
