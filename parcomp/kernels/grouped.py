"""A linear layer for each expert, over rows that are sorted by expert. `ends` says where each one's rows end.

Only the device reads `ends`, so the host never waits for a router. torch's grouped GEMM does that on Hopper
alone, and cannot write a weight's gradient in fp32 into its buffer. So the rest is Triton, but for a lone
expert: all rows are then its own, and cuBLAS is faster than either.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.kernels.backend import INTERPRETED, hopper_processors, jit, runs_triton, tl
from parcomp.kernels.linear import matmul_into
from parcomp.kernels.rows import ceil_div, dense_rows, power_of_two

# Tiles of rows that go through the columns together, so that the cache holds both operands.
BAND = 8


class Tiling(NamedTuple):
    side: int  # of a tile of the result
    step: int  # along the sum
    warps: int
    stages: int


# By the bytes of an element. Each fits the 99 KiB of shared memory that the smallest GPUs since Ampere have.
TILINGS = {2: Tiling(128, 64, 8, 3), 4: Tiling(64, 32, 4, 3)}
# For a weight's gradient in bf16 on Hopper, by a tile's width. On an H100 they take a fifth and a tenth less.
HOPPER_TILINGS = {256: Tiling(128, 64, 8, 4), 128: Tiling(128, 64, 4, 3)}


@jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # It has no arithmetic in bf16.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@jit(do_not_specialize=["tiles"])
def grouped_linear_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Each expert's rows start a tile. `tiles` is the most that this can take, and spare programs leave."""
    across: tl.constexpr = (WIDTH + SIDE - 1) // SIDE
    top, turn = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum(tiles - top, BAND)
    tile, column = top + turn % height, turn // height * SIDE + tl.arange(0, SIDE)[None, :]

    numbers = tl.arange(0, SLOTS)
    stops = tl.load(ends + numbers, numbers < EXPERTS, other=0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < EXPERTS), other=0)
    counts = (stops - starts + SIDE - 1) // SIDE
    passed = tl.cumsum(counts, 0)
    expert = tl.sum((passed <= tile).to(tl.int32), 0)
    if expert < EXPERTS:
        first = tl.sum(tl.where(numbers == expert, starts + (tile - passed + counts) * SIDE, 0), 0)
        row = first.to(tl.int64) + tl.arange(0, SIDE)[:, None]
        is_own = row < tl.load(ends + expert)
        depth = tl.arange(0, STEP)
        left = x + row * x_stride + depth[None, :]
        right = weight + expert.to(tl.int64) * expert_stride + column.to(tl.int64) * column_stride
        right += depth[:, None] * depth_stride
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for done in range(0, DEPTH, STEP):
            a = tl.load(left, is_own & (depth[None, :] < DEPTH - done), other=0.0)
            b = tl.load(right, (column < WIDTH) & (depth[:, None] < DEPTH - done), other=0.0)
            total = _product(a, b, total)
            left += STEP
            right += STEP * depth_stride
        tl.store(out + row * WIDTH + column, total, is_own & (column < WIDTH))


@jit
def grouped_weight_grad_kernel(
    left: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,
    right_stride: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
    BAND: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program sums all of an expert's rows for a tile, in order. With none, it writes zeros."""
    across: tl.constexpr = (WIDTH + WIDE - 1) // WIDE
    expert = tl.program_id(1)
    top, turn = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum((HEIGHT + SIDE - 1) // SIDE - top, BAND)
    row = (top + turn % height) * SIDE + tl.arange(0, SIDE)[:, None]
    column = turn // height * WIDE + tl.arange(0, WIDE)[None, :]
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    count, token = tl.load(ends + expert) - start, tl.arange(0, STEP)
    left += (start.to(tl.int64) + token[None, :]) * left_stride + row
    right += (start.to(tl.int64) + token[:, None]) * right_stride + column
    total = tl.zeros((SIDE, WIDE), tl.float32)
    for done in range(0, count, STEP):
        a = tl.load(left, (row < HEIGHT) & (token[None, :] < count - done), other=0.0)
        b = tl.load(right, (column < WIDTH) & (token[:, None] < count - done), other=0.0)
        total = _product(a, b, total)
        left += STEP * left_stride
        right += STEP * right_stride
    place = (expert.to(tl.int64) * HEIGHT + row) * WIDTH + column
    tl.store(out + place, total, (row < HEIGHT) & (column < WIDTH))


def _is_on_hopper(x: Tensor) -> bool:
    return x.is_cuda and bool(hopper_processors(x.device))


def _suits_torch(x: Tensor, weight: Tensor) -> bool:
    """It wants bf16 in rows that start at multiples of 16 bytes, and fewer than 1,024 experts."""
    is_aligned = all(t.is_contiguous() and not t.data_ptr() % 16 for t in (x, weight))
    is_aligned = is_aligned and not any(n % 8 for n in weight.shape[1:])
    return x.dtype == torch.bfloat16 and is_aligned and len(weight) < 1024 and _is_on_hopper(x)


def _groups(ends: Tensor) -> list[slice]:
    if len(ends) == 1:
        return [slice(None)]
    return [slice(*edges) for edges in pairwise([0, *ends.tolist()])]


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool = False) -> Tensor:
    """`linear` by each row's expert. The weight is `[experts, out, in]`, or `[experts, in, out]`."""
    matrices = weight if transposed else weight.mT
    experts, depth, width = matrices.shape
    if len(x) and experts > 1 and _suits_torch(x, weight):
        product: Tensor = torch.ops.aten._grouped_mm.default(x, matrices, ends)
        return product
    out = x.new_empty((len(x), width))
    if experts == 1 or not runs_triton(x):
        for rows, matrix in zip(_groups(ends), matrices, strict=True):
            matmul_into(out[rows], x[rows], matrix)
    elif out.numel():
        x, (side, step, warps, stages) = dense_rows(x), TILINGS[x.itemsize]
        tiles = (len(x) + experts * (side - 1)) // side
        grouped_linear_kernel[(tiles * ceil_div(width, side),)](
            *(x, x.stride(0), matrices, *matrices.mT.stride(), ends, out, tiles),
            *(experts, power_of_two(experts), width, depth, side, step, BAND),
            num_warps=warps,
            num_stages=stages,
        )
    return out


def grouped_input_grad(grad: Tensor, weight: Tensor, ends: Tensor, transposed: bool = False) -> Tensor:
    """The gradient of `grouped_linear` for `x`."""
    return grouped_linear(grad, weight, ends, not transposed)


def grouped_weight_grad(
    grad: Tensor, x: Tensor, ends: Tensor, transposed: bool = False, out: Tensor | None = None
) -> Tensor:
    """Its gradient for the weight: in `x`'s dtype, or written into a contiguous `out` in that tensor's."""
    left, right = map(dense_rows, (x, grad) if transposed else (grad, x))
    shape = experts, height, width = len(ends), left.shape[1], right.shape[1]
    out = x.new_empty(shape) if out is None else out
    if out.shape != shape or not out.is_contiguous():
        raise ParcompError(f"The experts' gradient needs a contiguous `out` of shape {list(shape)}.")
    if not len(x):
        return out.zero_()
    if experts == 1 or not runs_triton(x):
        for rows, matrix in zip(_groups(ends), out, strict=True):
            matmul_into(matrix, left[rows].t(), right[rows])
        return out
    side, step, warps, stages = TILINGS[x.itemsize]
    wide = side
    if x.itemsize == 2 and _is_on_hopper(x):
        wide = 128 if width % 256 else 256
        side, step, warps, stages = HOPPER_TILINGS[wide]
    grouped_weight_grad_kernel[(ceil_div(height, side) * ceil_div(width, wide), experts)](
        *(left, left.stride(0), right, right.stride(0), ends, out, height, width, side, wide, BAND, step),
        num_warps=warps,
        num_stages=stages,
    )
    return out
