"""Cross-entropy on rows of logits, which it turns into their gradient in place.

A softmax's denominator is held as a peak and the sum of `exp(logit - peak)`. Their log-sum-exp, as one
number, would lose the digits that a large peak takes.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.rows import load_fp32, power_of_two
from parcomp.kernels.softcap import tanh

Gather = Callable[[Tensor], Tensor]

WIDEST_BLOCK = 16384
PER_THREAD = 32


@jit
def _logits(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tuple:
    """The scaled and capped logits in fp32, and their derivative."""
    values = products.to(tl.float32)
    if SOFTCAP == 0:
        logits, slope = values * SCALE, SCALE
    else:
        squashed = tanh(values * (SCALE / SOFTCAP))
        logits, slope = squashed * SOFTCAP, (1 - squashed * squashed) * SCALE
    return logits, slope


@jit
def _merged(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    peak = tl.max(peaks)
    return peak, tl.sum(totals * tl.exp(peaks - peak))


@jit
def _lanes(BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A block's columns. A lane is what one thread loads at once."""
    return tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]


@jit
def _denominator(
    row: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Accesses run on into the row's padding, so that they stay 16 bytes wide."""
    # Each lane has its own peak, so the loop has no barrier. It is finite, so that a lane of nothing but
    # -inf adds 0 and not NaN.
    peaks = tl.full((BLOCK // VECTOR, 1), -3e38, tl.float32)
    totals = tl.zeros((BLOCK // VECTOR, 1), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        column = start + _lanes(BLOCK, VECTOR)
        values, _ = _logits(
            tl.load(row + column, column < STRIDE, eviction_policy="evict_last"), SCALE, SOFTCAP
        )
        values = tl.where(column < VOCAB, values, -float("inf"))
        higher = tl.maximum(peaks, tl.max(values, 1, keep_dims=True))
        totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(values - higher), 1, keep_dims=True)
        peaks = higher
    return _merged(peaks, totals)


@jit(do_not_specialize=["labels"])
def denominator_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    parts: tl.tensor,
    IGNORE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program per row writes this rank's peak and sum to `parts[row]`."""
    row = tl.program_id(0).to(tl.int64)
    peak, total = 0.0, 1.0
    if tl.load(labels + row) != IGNORE:
        peak, total = _denominator(logits + row * STRIDE, SCALE, SOFTCAP, VOCAB, STRIDE, BLOCK, VECTOR)
    tl.store(parts + 2 * row, peak)
    tl.store(parts + 2 * row + 1, total)


@jit(do_not_specialize=["labels", "losses", "first"], do_not_specialize_on_alignment=["parts"])
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    first: tl.tensor,
    parts: tl.tensor,
    RANKS: tl.constexpr,
    NEED_GRAD: tl.constexpr,
    IGNORE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program per row. `parts` is `[RANKS, rows, 2]`, or `None` if a row is the whole vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    label, lanes = tl.load(labels + row), _lanes(BLOCK, VECTOR)
    if label == IGNORE:
        tl.store(losses + row, 0.0)
        if NEED_GRAD:
            for start in range(0, VOCAB, BLOCK):
                tl.store(logits + start + lanes, tl.zeros(lanes.shape, tl.float32), start + lanes < STRIDE)
    else:
        if parts is not None:
            label = tl.where((label >= first) & (label - first < VOCAB), label - first, -1)
        target, _ = _logits(load_fp32(logits + label, (label >= 0) & (label < VOCAB)), SCALE, SOFTCAP)
        if parts is None:
            peak, total = _denominator(logits, SCALE, SOFTCAP, VOCAB, STRIDE, BLOCK, VECTOR)
        else:
            peak, total = -3e38, 0.0
            for rank in range(RANKS):
                part = parts + 2 * (row + tl.num_programs(0).to(tl.int64) * rank)
                higher = tl.maximum(peak, tl.load(part))
                total = total * tl.exp(peak - higher) + tl.load(part + 1) * tl.exp(tl.load(part) - higher)
                peak = higher
            # Without a reduction's barrier, one warp could overwrite the target before another reads it.
            tl.debug_barrier()
        loss = peak - target + tl.log(total)
        tl.store(losses + row, loss if parts is None else tl.where(label >= 0, loss, 0.0))
        if NEED_GRAD:
            share = 1 / total
            # Last block first, as the likeliest to be in the cache still. The loop counts up because
            # Triton loses track of alignment when a step is negative.
            for done in range(0, VOCAB, BLOCK):
                column = (VOCAB - 1) // BLOCK * BLOCK - done + lanes
                products = tl.load(logits + column, column < STRIDE, eviction_policy="evict_first")
                values, slope = _logits(products, SCALE, SOFTCAP)
                grad = tl.exp(values - peak) * share
                grad = tl.where(column == label.to(tl.int32), grad - 1, grad) * slope
                tl.store(logits + column, tl.where(column < VOCAB, grad, 0.0), column < STRIDE)


def _log_probabilities(logits: Tensor, gather: Gather | None) -> Tensor:
    if gather is None:
        return logits.log_softmax(-1)
    peak = logits.amax(-1, keepdim=True).clamp_(min=-3e38)
    parts = torch.cat((peak, (logits - peak).exp_().sum(-1, keepdim=True)), -1)
    peaks, totals = gather(parts.flatten()).unflatten(1, parts.shape).split(1, -1)
    peak = peaks.amax(0)
    return (logits - peak).sub_((totals * (peaks - peak).exp()).sum(0).log())


def cross_entropy_rows(
    logits: Tensor,
    vocab: int,
    labels: Tensor,
    losses: Tensor,
    ignore_index: int,
    need_grad: bool,
    scale: float = 1.0,
    softcap: float = 0.0,
    first: int = 0,
    gather: Gather | None = None,
) -> None:
    """Fills `losses`, and if `need_grad` turns the first `vocab` columns of `logits` into their gradient.

    All three tensors are contiguous. The columns past `vocab` may hold anything, and their gradient is 0.
    With `gather`, which is called once, the columns are the tokens from `first` on, and a row whose label
    another rank holds has a loss of 0.
    """
    if runs_triton(logits):
        block = min(max(power_of_two(vocab), 32 * PER_THREAD), WIDEST_BLOCK)
        sizes = vocab, logits.shape[1], block, 16 // logits.element_size()
        constants = ignore_index, float(scale), float(softcap), *sizes
        grid, warps, parts = (len(logits),), block // (32 * PER_THREAD), None
        if gather is not None:
            mine = losses.new_empty(2 * len(logits))
            denominator_kernel[grid](logits, labels, mine, *constants, num_warps=warps)
            parts = gather(mine).contiguous()
        ranks = 1 if parts is None else len(parts)
        cross_entropy_kernel[grid](
            logits, labels, losses, first, parts, ranks, need_grad, *constants, num_warps=warps
        )
        return
    values = logits[:, :vocab].float()
    values = values if scale == 1 else values * scale
    squashed = (values / softcap).tanh_() if softcap else None
    log_p = _log_probabilities(values if squashed is None else squashed * softcap, gather)
    ignored, places = labels[:, None] == ignore_index, labels[:, None] - first
    targets = places.clamp(0, vocab - 1)
    is_here = (targets == places) & ~ignored
    losses.copy_(log_p.gather(1, targets).neg_().masked_fill_(~is_here, 0)[:, 0])
    if need_grad:
        grad = log_p.exp_().scatter_add_(1, targets, -is_here.float())
        if squashed is not None:
            grad *= 1 - squashed.square_()
        if scale != 1:
            grad *= scale
        logits[:, :vocab] = grad.masked_fill_(ignored, 0)
        logits[:, vocab:] = 0
