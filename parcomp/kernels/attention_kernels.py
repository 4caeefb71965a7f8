"""Flash attention's three Triton kernels, with padding, documents, a window, a soft cap and dropout.

A program owns a tile of positions and steps through those that they can see: first the tiles that all of
them see whole, and then, with a mask, those at the edges. Backward is two kernels, one owning queries and one
owning keys, so each gradient has one writer and is the same on every run.

With an `offset`, the queries are only `share` of the `length` positions, from that one on.
"""

from __future__ import annotations

from parcomp.kernels.attention_tiles import (
    attendable,
    dropout_factor,
    head_of,
    hide,
    load_rows,
    locate,
    product,
    scores_of,
    span,
    start_of,
    statistics_at,
    store_rows,
    walk,
)
from parcomp.kernels.backend import jit, tl

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16. Scalars below are
# annotated as tensors because Triton takes `int` and `float` to mean 32 bits and never None.
_kernel = jit(
    do_not_specialize=["rows", "length", "heads", "groups", "behind", "ahead", "seed", "offset", "share"]
)


@_kernel
def output_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, lse: tl.tensor,
    mask: tl.tensor, order: tl.tensor, rows: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    offset: tl.tensor, share: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    """`scale` and `softcap` are not negative, so the largest score is that of the largest product."""
    count = length if share is None else share
    batch, head, own = locate(order, rows, count, heads, OWNED, BLOCK, True)
    queries, row, group = own + tl.arange(0, OWNED), batch % rows, head // (heads // groups)
    index = statistics_at(batch, heads, head, count) + queries
    low, high = span(mask, row, queries if offset is None else queries + offset, length, behind, ahead)
    tiles = walk(low, high, None if mask is None else mask + row * 3 * length, STEP)
    q_tile = load_rows(head_of(q, batch, head), own, count, OWNED, DIM, WIDTH, True)
    k_head, v_head = head_of(k, batch, group), head_of(v, batch, group)

    peak = tl.full([OWNED], float("-inf"), tl.float32)
    total = tl.zeros([OWNED], tl.float32)
    mixed = tl.zeros([OWNED, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        for number in range(tiles[2 + EDGE]):
            first = start_of(tiles, number, STEP, EDGE)
            keys = first + tl.arange(0, STEP)
            k_tile = load_rows(k_head, first, length, STEP, DIM, WIDTH, EDGE)
            scores, factor, _ = scores_of(q_tile, k_tile, scale, softcap, ROUGH)
            if EDGE:
                scores = hide(scores * factor, keys, low, high)
                if mask is not None:
                    scores = tl.where(attendable(mask, row, keys, length)[None, :], scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # No key yet: not -inf minus -inf.
                weights = tl.exp2(scores - shift[:, None])
            else:
                new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
                shift = new_peak
                weights = tl.exp2(scores * factor - shift[:, None])
            decay = tl.exp2(peak - shift)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            if dropout is not None:
                weights *= dropout_factor(seed, dropout, boost, index[:, None], keys[None, :], length)
            v_tile = load_rows(v_head, first, length, STEP, DIM, WIDTH, EDGE)
            mixed = product(weights, v_tile, mixed * decay[:, None])

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    store_rows(head_of(out, batch, head), own, count, mixed * (1 / total)[:, None], DIM)
    tl.store(lse + index, tl.where(blind, 0.0, peak + tl.log2(total)), queries < count)


@_kernel
def query_grad_kernel(
    grad: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, dq: tl.tuple,
    lse: tl.tensor, means: tl.tensor, mask: tl.tensor, order: tl.tensor, rows: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    offset: tl.tensor, share: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and for the next kernel `means`: each query's mean gradient of a probability."""
    count = length if share is None else share
    batch, head, own = locate(order, rows, count, heads, OWNED, BLOCK, True)
    queries, row, group = own + tl.arange(0, OWNED), batch % rows, head // (heads // groups)
    index = statistics_at(batch, heads, head, count) + queries
    low, high = span(mask, row, queries if offset is None else queries + offset, length, behind, ahead)
    tiles = walk(low, high, None if mask is None else mask + row * 3 * length, STEP)
    q_tile = load_rows(head_of(q, batch, head), own, count, OWNED, DIM, WIDTH, True)
    grad_tile = load_rows(head_of(grad, batch, head), own, count, OWNED, DIM, WIDTH, True)
    out_tile = load_rows(head_of(out, batch, head), own, count, OWNED, DIM, WIDTH, True)
    mean = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    tl.store(means + index, mean, queries < count)
    shift = tl.load(lse + index, queries < count, 0.0)
    k_head, v_head = head_of(k, batch, group), head_of(v, batch, group)

    dq_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        for number in range(tiles[2 + EDGE]):
            first = start_of(tiles, number, STEP, EDGE)
            keys = first + tl.arange(0, STEP)
            k_tile = load_rows(k_head, first, length, STEP, DIM, WIDTH, EDGE)
            v_tile = load_rows(v_head, first, length, STEP, DIM, WIDTH, EDGE)
            scores, factor, slope = scores_of(q_tile, k_tile, scale, softcap, ROUGH)
            scores = scores * factor - shift[:, None]
            if EDGE:
                scores = hide(scores, keys, low, high)
                if mask is not None:
                    scores = tl.where(attendable(mask, row, keys, length)[None, :], scores, float("-inf"))
            probabilities, dweights = tl.exp2(scores), product(grad_tile, tl.trans(v_tile))
            if dropout is not None:
                dweights *= dropout_factor(seed, dropout, boost, index[:, None], keys[None, :], length)
            dq_tile = product(probabilities * (dweights - mean[:, None]) * slope, k_tile, dq_tile)
    store_rows(head_of(dq, batch, head), own, count, dq_tile * scale, DIM)


@_kernel
def key_grad_kernel(
    grad: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, dk: tl.tuple, dv: tl.tuple,
    lse: tl.tensor, means: tl.tensor, mask: tl.tensor, order: tl.tensor, rows: tl.tensor,
    length: tl.tensor, heads: tl.tensor, groups: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, seed: tl.tensor, dropout: tl.tensor, boost: tl.tensor,
    offset: tl.tensor, share: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dk and dv, or the one that is not None, summed over a group's heads. Tiles are [key, query]."""
    count = length if share is None else share
    batch, group, own = locate(order, rows, length, groups, OWNED, BLOCK, False)
    keys, row, members = own + tl.arange(0, OWNED), batch % rows, heads // groups
    low, high = span(mask, row, keys, length, ahead, behind)
    if mask is not None:
        allowed = attendable(mask, row, keys, length)
        low, high = tl.where(allowed, low, length), tl.where(allowed, high, 0)
    if offset is not None:
        low, high = tl.maximum(low - offset, 0), tl.minimum(high - offset, count)
        is_seen = low < high
        low, high = tl.where(is_seen, low, count), tl.where(is_seen, high, 0)
    tiles = walk(low, high, None, STEP)
    k_tile = load_rows(head_of(k, batch, group), own, length, OWNED, DIM, WIDTH, True)
    v_tile = load_rows(head_of(v, batch, group), own, length, OWNED, DIM, WIDTH, True)

    dk_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    dv_tile = tl.zeros([OWNED, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        # One loop over heads and tiles, so that the pipeline of loads does not drain after each head.
        number, member = 0, 0
        for _ in range(tiles[2 + EDGE] * members):
            first, head = start_of(tiles, number, STEP, EDGE), group * members + member
            is_last = member + 1 == members
            number, member = tl.where(is_last, number + 1, number), tl.where(is_last, 0, member + 1)
            queries = first + tl.arange(0, STEP)
            index = statistics_at(batch, heads, head, count) + queries
            q_tile = load_rows(head_of(q, batch, head), first, count, STEP, DIM, WIDTH, EDGE)
            grad_tile = load_rows(head_of(grad, batch, head), first, count, STEP, DIM, WIDTH, EDGE)
            shift = tl.load(lse + index, queries < count, 0.0) if EDGE else tl.load(lse + index)
            scores, factor, slope = scores_of(k_tile, q_tile, scale, softcap, ROUGH)
            scores = scores * factor - shift[None, :]
            probabilities = tl.exp2(hide(scores, queries, low, high) if EDGE else scores)
            kept = 1.0
            if dropout is not None:
                kept = dropout_factor(seed, dropout, boost, index[None, :], keys[:, None], length)
            # In this order dv's product, which nothing waits for, runs beside the arithmetic for dk.
            dweights = product(v_tile, tl.trans(grad_tile)) * kept
            if dv is not None:
                dv_tile = product(probabilities * kept, grad_tile, dv_tile)
            if dk is not None:
                mean = tl.load(means + index, queries < count, 0.0) if EDGE else tl.load(means + index)
                dk_tile = product(probabilities * (dweights - mean[None, :]) * slope, q_tile, dk_tile)
    if dk is not None:
        store_rows(head_of(dk, batch, group), own, length, dk_tile * scale, DIM)
    if dv is not None:
        store_rows(head_of(dv, batch, group), own, length, dv_tile, DIM)
