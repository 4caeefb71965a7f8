"""Rotary position embedding, alone or while splitting a packed projection into q, k and v."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.rows import dense_rows, load_fp32, power_of_two

# Pairs of elements that a program rotates at a time.
TILE = 512
WARPS = 1


@jit
def _move_heads(
    source: tl.tensor,
    head_stride: tl.tensor,
    target: tl.tensor,
    factors: tl.tuple,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Copies one token's heads, multiplying each pair by the 2 x 2 matrix `factors` if there is one."""
    column = tl.arange(0, BLOCK)[None, :]
    for start in range(0, HEADS, ROWS):
        head = start + tl.arange(0, ROWS)[:, None]
        inside = (head < HEADS) & (column < HALF)
        pointers = source + head.to(tl.int64) * head_stride + column
        first, second = load_fp32(pointers, inside), load_fp32(pointers + HALF, inside)
        if factors is not None:
            first, second = first * factors[0] + second * factors[1], first * factors[2] + second * factors[3]
        pointers = target + head * (2 * HALF) + column
        tl.store(pointers, first, inside)
        tl.store(pointers + HALF, second, inside)


@jit(do_not_specialize=["length"])
def rotary_kernel(
    cos: tl.tensor,
    cos_batch: tl.tensor,
    cos_seq: tl.tensor,
    sin: tl.tensor,
    sin_batch: tl.tensor,
    sin_seq: tl.tensor,
    length: tl.tensor,
    q: tl.tensor,
    q_batch: tl.tensor,
    q_seq: tl.tensor,
    q_head: tl.tensor,
    q_out: tl.tensor,
    k: tl.tensor,
    k_batch: tl.tensor,
    k_seq: tl.tensor,
    k_head: tl.tensor,
    k_out: tl.tensor,
    v: tl.tensor,
    v_batch: tl.tensor,
    v_seq: tl.tensor,
    v_head: tl.tensor,
    v_out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """A program per token, which reads its angles once for all heads. Outputs are apart or `PACKED`."""
    token = tl.program_id(0).to(tl.int64)
    batch, position = token // length, token % length
    column = tl.arange(0, BLOCK)[None, :]
    cos += batch * cos_batch + position * cos_seq + column
    sin += batch * sin_batch + position * sin_seq + column
    cos1, cos2 = load_fp32(cos, column < HALF), load_fp32(cos + HALF, column < HALF)
    sin1, sin2 = load_fp32(sin, column < HALF), load_fp32(sin + HALF, column < HALF)
    factors = (cos1, sin2, -sin1, cos2) if BACKWARD else (cos1, -sin1, sin2, cos2)
    if PACKED:
        q_start = token * (HEADS + 2 * KV_HEADS) * 2 * HALF
        kv_start = q_start
    else:
        q_start = token * HEADS * 2 * HALF
        kv_start = token * KV_HEADS * 2 * HALF
    q += batch * q_batch + position * q_seq
    _move_heads(q, q_head, q_out + q_start, factors, HEADS, HALF, BLOCK, ROWS)
    if KV_HEADS > 0:
        k += batch * k_batch + position * k_seq
        _move_heads(k, k_head, k_out + kv_start, factors, KV_HEADS, HALF, BLOCK, ROWS)
    if v is not None:
        v += batch * v_batch + position * v_seq
        _move_heads(v, v_head, v_out + kv_start, None, KV_HEADS, HALF, BLOCK, ROWS)


def _launch(
    sources: Sequence[Tensor], targets: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool
) -> None:
    batch, length, heads, dim = sources[0].shape
    if batch * length == 0:
        return
    arguments: list[Any] = []
    for table in (cos, sin):
        table = dense_rows(table).expand(batch, length, dim)
        arguments += (table, *table.stride()[:2])
    arguments.append(length)
    for source, target in zip(map(dense_rows, sources), targets, strict=True):
        arguments += (source, *source.stride()[:3], target)
    arguments += (None, 0, 0, 0, None) * (3 - len(sources))
    kv_heads = sources[1].shape[2] if len(sources) > 1 else 0
    block = power_of_two(dim // 2)
    rows = max(1, min(TILE // block, power_of_two(heads)))
    packed = backward or targets is sources
    rotary_kernel[(batch * length,)](
        *arguments, heads, kv_heads, dim // 2, block, rows, backward, packed, num_warps=WARPS
    )


def _twin(
    sources: Sequence[Tensor], targets: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool
) -> None:
    cos, sin = cos[:, :, None].float(), sin[:, :, None].float()
    for source, target in zip(sources[:2], targets, strict=False):
        if backward:
            first, second = (source * sin).chunk(2, -1)
            target.copy_(source * cos + torch.cat((second, -first), -1))
        else:
            first, second = source.chunk(2, -1)
            target.copy_(source * cos + torch.cat((-second, first), -1) * sin)
    if len(sources) == 3:
        targets[2].copy_(sources[2])


def _rotate(
    sources: Sequence[Tensor], targets: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool
) -> None:
    """Writes q, k and v, or the first of them, to their targets, rotating all but v.

    Targets are parts of one packed tensor in backward, and where they are the sources.
    """
    (_launch if runs_triton(sources[0]) else _twin)(sources, targets, cos, sin, backward)


def _unpack(qkv: Tensor, heads: int, kv_heads: int, dim: int) -> Sequence[Tensor]:
    by_head = qkv.view(*qkv.shape[:2], heads + 2 * kv_heads, dim)
    return by_head.split_with_sizes((heads, kv_heads, kv_heads), 2)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat(-x2, x1) * sin`: `x` is `[batch, seq, heads, dim]`, a table `[batch or 1, seq, dim]`."""
    y = x.new_empty(x.shape)
    _rotate((x,), (y,), cos, sin, backward=False)
    return y


def rotary_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `rotary` for `x`."""
    dx = grad.new_empty(grad.shape)
    _rotate((grad,), (dx,), cos, sin, backward=True)
    return dx


def split_rotary(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, overwrite: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts a packed projection into q, k and v of `[batch, seq, heads, dim]`, and rotates q and k.

    With `overwrite` they are views of a contiguous `qkv`, and v does not move.
    """
    parts = _unpack(qkv, heads, kv_heads, cos.shape[-1])
    if overwrite:
        rotated = parts[:2]
        _rotate(rotated, rotated, cos, sin, backward=False)
        return parts[0], parts[1], parts[2]
    q, k, v = (qkv.new_empty(part.shape) for part in parts)
    _rotate(parts, (q, k, v), cos, sin, backward=False)
    return q, k, v


def split_rotary_backward(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `split_rotary` for the packed projection."""
    batch, length, heads, dim = grad_q.shape
    kv_heads = grad_k.shape[2]
    dqkv = grad_q.new_empty((batch, length, (heads + 2 * kv_heads) * dim))
    _rotate((grad_q, grad_k, grad_v), _unpack(dqkv, heads, kv_heads, dim), cos, sin, backward=True)
    return dqkv
