"""The Triton functions that attention's kernels share: which tile, what it may see, and its scores."""

from __future__ import annotations

from parcomp.kernels.backend import jit, tl
from parcomp.kernels.softcap import tanh


@jit
def locate(length: int, heads: int, OWNED: tl.constexpr, LAST_FIRST: tl.constexpr) -> tl.tuple:
    """This program's row of the batch, head and positions.

    The grid is flat because its other axes stop at 65,535. Under causality the last queries and the first
    keys have the most work, and starting with them keeps the grid's tail short.
    """
    blocks = tl.cdiv(length, OWNED)
    block = tl.program_id(0) % blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    flat_head = (tl.program_id(0) // blocks).to(tl.int64)
    return flat_head // heads, flat_head % heads, block * OWNED + tl.arange(0, OWNED)


@jit
def span(
    mask: tl.tensor, batch: tl.tensor, positions: tl.tensor, length: int, before: int, after: int
) -> tl.tuple:
    """For each position, the range of those in its reach and its document. It is empty beyond the length."""
    inside = positions < length
    low, high = tl.maximum(positions - before, 0), tl.minimum(positions + after + 1, length)
    if mask is not None:
        low = tl.maximum(low, tl.load(mask + (batch * 3 + 1) * length + positions, inside, 0))
        high = tl.minimum(high, tl.load(mask + (batch * 3 + 2) * length + positions, inside, 0))
    return tl.where(inside, low, length), tl.where(inside, high, 0)


@jit
def attendable(mask: tl.tensor, batch: tl.tensor, keys: tl.tensor, length: int) -> tl.tensor:
    return tl.load(mask + batch * 3 * length + keys, keys < length, 0) != 0


@jit
def load_rows(
    tensor: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    length: int,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rows of one head, padded with zeros. `tensor` is a pointer and its batch, seq and head strides."""
    rows = tensor[0] + batch * tensor[1] + head * tensor[3] + positions.to(tl.int64) * tensor[2]
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns, (positions[:, None] < length) & (columns < DIM), 0.0)


@jit
def store_rows(
    tensor: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    length: int,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    rows = tensor[0] + batch * tensor[1] + head * tensor[3] + positions.to(tl.int64) * tensor[2]
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + columns, tile, (positions[:, None] < length) & (columns < DIM))


@jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in fp32, with `a` rounded to `b`'s dtype. fp32 inputs are never cut to tf32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@jit
def scores_of(a: tl.tensor, b: tl.tensor, scale: float, softcap: float) -> tl.tuple:
    """The scores of two tiles' rows, in base 2, and the soft cap's derivative."""
    log2_e = 1.4426950408889634
    scores = product(a, tl.trans(b))
    if softcap is None:
        slope = 1.0
        scores *= scale * log2_e
    else:
        squashed = tanh(scores * (scale / softcap))
        slope = 1 - squashed * squashed
        scores = squashed * (softcap * log2_e)
    return scores, slope


@jit
def dropout_factor(
    seed: int, dropout: float, boost: float, query_index: tl.tensor, keys: tl.tensor, length: int
) -> tl.tensor:
    """0 or `boost`. A draw depends on the element's index alone, so that every tiling replays it."""
    return tl.where(tl.rand(seed, query_index * length + keys) >= dropout, boost, 0.0)
