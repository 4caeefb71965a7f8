"""Sees a tensor as the rows of its last dimension, which is how every kernel here reads it."""

import math

import torch
from torch import Tensor


def as_matrix(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[rows, width]`, without a copy where one stride steps through the rows."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def rounded(value: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """A fresh value as a contiguous result in `dtype`, or written into `out` in that tensor's dtype."""
    return value.to(dtype).contiguous() if out is None else out.copy_(value)
