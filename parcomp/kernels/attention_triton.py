"""Flash attention in Triton, with padding, documents, a window, a soft cap and dropout.

A program owns a tile of positions and steps through those that they can see. Backward is two kernels, one
owning queries and one owning keys, so each gradient has one writer and is the same on every run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.kernels.attention_options import Options, Path, Triple
from parcomp.kernels.attention_tiles import (
    attendable,
    dropout_factor,
    load_rows,
    locate,
    product,
    scores_of,
    span,
    store_rows,
)
from parcomp.kernels.backend import jit, tl
from parcomp.kernels.rows import ceil_div, power_of_two

MAX_DIM = 256
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Tiling(NamedTuple):
    owned: int
    step: int
    warps: int
    stages: int


# By bytes an element and padded head width: the tilings of the output, dq and dk/dv kernels.
TILINGS = {
    (2, 64): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
    (2, 128): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
    (2, 256): (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(32, 32, 8, 1)),
    (4, 64): (Tiling(32, 32, 4, 2),) * 3,
    (4, 128): (Tiling(32, 32, 8, 1),) * 3,
    (4, 256): (Tiling(16, 16, 8, 1),) * 3,
}

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16. Scalars below are
# annotated as tensors because Triton takes `int` and `float` to mean 32 bits and never None.
_kernel = jit(do_not_specialize=["length", "heads", "groups", "behind", "ahead", "seed"])


@_kernel
def output_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, lse: tl.tensor, mask: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, queries = locate(length, heads, OWNED, True)
    group = head // (heads // groups)
    index = (batch * heads + head) * length + queries
    low, high = span(mask, batch, queries, length, behind, ahead)
    q_tile = load_rows(q, batch, head, queries, length, DIM, WIDTH)

    peak = tl.full([OWNED], float("-inf"), tl.float32)
    total = tl.zeros([OWNED], tl.float32)
    mixed = tl.zeros([OWNED, WIDTH], tl.float32)
    for first in range(tl.min(low), tl.max(high), STEP):
        keys = first + tl.arange(0, STEP)
        scores, _ = scores_of(q_tile, load_rows(k, batch, group, keys, length, DIM, WIDTH), scale, softcap)
        visible = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        if mask is not None:
            visible &= attendable(mask, batch, keys, length)[None, :]
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # No key yet: avoid -inf minus -inf.
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if dropout is not None:
            weights *= dropout_factor(seed, dropout, boost, index[:, None], keys[None, :], length)
        v_tile = load_rows(v, batch, group, keys, length, DIM, WIDTH)
        mixed = product(weights, v_tile, mixed * decay[:, None])

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    store_rows(out, batch, head, queries, length, mixed / total[:, None], DIM)
    tl.store(lse + index, tl.where(blind, 0.0, peak + tl.log2(total)), queries < length)


@_kernel
def query_grad_kernel(
    grad: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, dq: tl.tuple,
    lse: tl.tensor, means: tl.tensor, mask: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and for the next kernel `means`: each query's mean gradient of a probability."""
    batch, head, queries = locate(length, heads, OWNED, True)
    group = head // (heads // groups)
    index = (batch * heads + head) * length + queries
    low, high = span(mask, batch, queries, length, behind, ahead)
    q_tile = load_rows(q, batch, head, queries, length, DIM, WIDTH)
    grad_tile = load_rows(grad, batch, head, queries, length, DIM, WIDTH)
    out_tile = load_rows(out, batch, head, queries, length, DIM, WIDTH)
    mean = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    tl.store(means + index, mean, queries < length)
    shift = tl.load(lse + index, queries < length, 0.0)

    dq_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    for first in range(tl.min(low), tl.max(high), STEP):
        keys = first + tl.arange(0, STEP)
        k_tile = load_rows(k, batch, group, keys, length, DIM, WIDTH)
        scores, slope = scores_of(q_tile, k_tile, scale, softcap)
        visible = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        if mask is not None:
            visible &= attendable(mask, batch, keys, length)[None, :]
        probabilities = tl.exp2(tl.where(visible, scores - shift[:, None], float("-inf")))

        dweights = product(grad_tile, tl.trans(load_rows(v, batch, group, keys, length, DIM, WIDTH)))
        if dropout is not None:
            dweights *= dropout_factor(seed, dropout, boost, index[:, None], keys[None, :], length)
        dq_tile = product(probabilities * (dweights - mean[:, None]) * slope, k_tile, dq_tile)
    store_rows(dq, batch, head, queries, length, dq_tile * scale, DIM)


@_kernel
def key_grad_kernel(
    grad: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, dk: tl.tuple, dv: tl.tuple,
    lse: tl.tensor, means: tl.tensor, mask: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dk and dv, summed over the heads of a group. Its tiles are [key, query]."""
    batch, group, keys = locate(length, groups, OWNED, False)
    low, high = span(mask, batch, keys, length, ahead, behind)
    if mask is not None:
        allowed = attendable(mask, batch, keys, length)
        low, high = tl.where(allowed, low, length), tl.where(allowed, high, 0)
    start, stop = tl.min(low), tl.max(high)
    k_tile = load_rows(k, batch, group, keys, length, DIM, WIDTH)
    v_tile = load_rows(v, batch, group, keys, length, DIM, WIDTH)

    dk_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    dv_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    for member in range(heads // groups):
        head = group * (heads // groups) + member
        for first in range(start, stop, STEP):
            queries = first + tl.arange(0, STEP)
            index = (batch * heads + head) * length + queries
            q_tile = load_rows(q, batch, head, queries, length, DIM, WIDTH)
            grad_tile = load_rows(grad, batch, head, queries, length, DIM, WIDTH)
            shift = tl.load(lse + index, queries < length, 0.0)
            mean = tl.load(means + index, queries < length, 0.0)
            scores, slope = scores_of(k_tile, q_tile, scale, softcap)
            visible = (queries[None, :] >= low[:, None]) & (queries[None, :] < high[:, None])
            probabilities = tl.exp2(tl.where(visible, scores - shift[None, :], float("-inf")))

            weights, dweights = probabilities, product(v_tile, tl.trans(grad_tile))
            if dropout is not None:
                kept = dropout_factor(seed, dropout, boost, index[None, :], keys[:, None], length)
                weights, dweights = weights * kept, dweights * kept
            dv_tile = product(weights, grad_tile, dv_tile)
            dk_tile = product(probabilities * (dweights - mean[None, :]) * slope, q_tile, dk_tile)
    store_rows(dk, batch, group, keys, length, dk_tile * scale, DIM)
    store_rows(dv, batch, group, keys, length, dv_tile, DIM)


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    batch, length, heads, _ = q.shape
    state = options.draw_state()
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=torch.float32)
    tensors = (*_strided(q, k, v, out), lse)
    _launch(output_kernel, _tilings(q)[0], heads, tensors, q, k, state, options)
    return out, lse, state


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    inputs, statistics = _strided(grad, q, k, v), (lse.contiguous(), lse.new_empty(lse.shape))
    tensors = (*inputs, *_strided(out, dq), *statistics)
    _launch(query_grad_kernel, _tilings(q)[1], q.shape[2], tensors, q, k, state, options)
    tensors = (*inputs, *_strided(dk, dv), *statistics)
    _launch(key_grad_kernel, _tilings(q)[2], k.shape[2], tensors, q, k, state, options)
    return dq, dk, dv


def _launch(
    kernel: Any,
    tiling: Tiling,
    owned_heads: int,
    tensors: tuple[Any, ...],
    q: Tensor,
    k: Tensor,
    state: Tensor,
    options: Options,
) -> None:
    """An option that is off goes in as None, which compiles its code away."""
    batch, length, heads, dim = q.shape
    grid = (batch * owned_heads * ceil_div(length, tiling.owned),)
    sizes = (length, heads, k.shape[2], *options.reach(length))
    dropout = (int(state[0]), options.dropout or None, options.boost)
    with torch.cuda.device_of(q):
        kernel[grid](
            *tensors,
            options.mask,
            *sizes,
            options.scale,
            options.softcap or None,
            *dropout,
            DIM=dim,
            WIDTH=_width(dim),
            OWNED=tiling.owned,
            STEP=tiling.step,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _strided(*tensors: Tensor) -> list[tuple[Any, ...]]:
    """Each tensor with its batch, seq and head strides. One whose rows are not dense is copied."""
    dense = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in tensors)
    return [(tensor, *tensor.stride()[:3]) for tensor in dense]


def _tilings(q: Tensor) -> tuple[Tiling, ...]:
    return TILINGS[q.dtype.itemsize, max(_width(q.shape[3]), 64)]


def _width(dim: int) -> int:
    """A tile's sides are powers of two, and a product needs at least 16."""
    return max(power_of_two(dim), 16)


TRITON = Path("triton", _forward, _backward)
