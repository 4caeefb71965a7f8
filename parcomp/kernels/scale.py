"""Scales a gradient that forward has already computed by the one that reaches the loss."""

from __future__ import annotations

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.rows import ceil_div, load_fp32, rounded

BLOCK = 1024


@jit(do_not_specialize=["size"])
def scale_kernel(
    gradient: tl.tensor, scale: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    # Only the last block has a mask, which for an odd size would make every access scalar.
    if start + BLOCK <= size:
        tl.store(out + index, tl.load(gradient + index).to(tl.float32) * tl.load(scale))
    else:
        tl.store(out + index, load_fp32(gradient + index, index < size) * tl.load(scale), index < size)


def scale_gradient(gradient: Tensor, scale: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`gradient * scale` for a 0-d fp32 `scale`, taken in fp32: in `dtype`, or written into `out`."""
    size = gradient.numel()
    if not runs_triton(gradient) or size == 0 or (out is not None and not out.is_contiguous()):
        return rounded(gradient.float() * scale, dtype, out)
    if out is None:
        out = gradient.new_empty(gradient.shape, dtype=dtype)
    scale_kernel[(ceil_div(size, BLOCK),)](gradient.contiguous(), scale, out, size, BLOCK)
    return out
