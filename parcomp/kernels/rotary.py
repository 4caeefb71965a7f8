"""Rotary position embedding, alone or while splitting a packed projection into q, k and v."""

import torch
from torch import Tensor

from parcomp.kernels.rows import rounded


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat(-x2, x1) * sin` for `x` of `[batch, seq, heads, dim]`."""
    first, second = x.float().chunk(2, -1)
    return rounded(x.float() * cos[:, :, None] + torch.cat((-second, first), -1) * sin[:, :, None], x.dtype)


def rotary_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `rotary` for `x`."""
    first, second = (grad.float() * sin[:, :, None]).chunk(2, -1)
    return rounded(grad.float() * cos[:, :, None] + torch.cat((second, -first), -1), grad.dtype)


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts a packed projection into q, k and v of `[batch, seq, heads, dim]`, and rotates q and k."""
    q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, cos.shape[-1])).split([heads, kv_heads, kv_heads], 2)
    return rotary(q, cos, sin), rotary(k, cos, sin), v.clone(memory_format=torch.contiguous_format)


def split_rotary_backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `split_rotary` for the packed projection."""
    parts = rotary_backward(grad_q, cos, sin), rotary_backward(grad_k, cos, sin), grad_v
    return torch.cat([part.flatten(2) for part in parts], 2).contiguous()
