"""The output projection fused with cross-entropy, a chunk of rows at a time.

The gradients are computed with the loss, while each chunk's logits are at hand. Backward only scales them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.linear import matmul_into
from parcomp.kernels.rows import as_matrix, ceil_div, load_fp32, power_of_two, rounded

# Bytes of logits in a chunk, and the fewest chunks. Each chunk reads and writes the whole of the weight's
# fp32 gradient, which only a GEMM over thousands of rows hides.
GPU_CHUNKS = (2**30, 2)
CPU_CHUNKS = (2**25, 4)
# Rows of logits start at multiples of this many elements, whatever the vocabulary.
ROW_ALIGNMENT = 64
WIDEST_BLOCK = 16384
PER_THREAD = 32
SCALE_BLOCK = 1024


@jit(do_not_specialize=["labels", "losses"])
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    IGNORE: tl.constexpr,
    NEED_GRAD: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program per row. Accesses run on into the row's padding, so that they stay 16 bytes wide."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    label = tl.load(labels + row)
    # A lane is what one thread loads at once. Each has its own running maximum, so the loop has no barrier.
    lanes = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    if label == IGNORE:
        tl.store(losses + row, 0.0)
        if NEED_GRAD:
            for start in range(0, VOCAB, BLOCK):
                tl.store(logits + start + lanes, tl.zeros(lanes.shape, tl.float32), start + lanes < STRIDE)
    else:
        target = load_fp32(logits + label, (label >= 0) & (label < VOCAB))
        # Finite, so that a lane of nothing but -inf adds 0 and not NaN.
        peaks = tl.full((BLOCK // VECTOR, 1), -3e38, tl.float32)
        totals = tl.zeros((BLOCK // VECTOR, 1), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            column = start + lanes
            values = tl.load(logits + column, column < STRIDE, eviction_policy="evict_last").to(tl.float32)
            values = tl.where(column < VOCAB, values, -float("inf"))
            higher = tl.maximum(peaks, tl.max(values, 1, keep_dims=True))
            totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(values - higher), 1, keep_dims=True)
            peaks = higher
        peak = tl.max(peaks)
        total = tl.sum(totals * tl.exp(peaks - peak))
        tl.store(losses + row, peak - target + tl.log(total))
        if NEED_GRAD:
            share = 1 / total
            # Last block first, as the likeliest to be in the cache still. The loop counts up because
            # Triton loses track of alignment when a step is negative.
            for done in range(0, VOCAB, BLOCK):
                column = (VOCAB - 1) // BLOCK * BLOCK - done + lanes
                values = tl.load(logits + column, column < STRIDE, eviction_policy="evict_first")
                grad = tl.exp(values.to(tl.float32) - peak) * share
                grad = tl.where(column == label.to(tl.int32), grad - 1, grad)
                tl.store(logits + column, tl.where(column < VOCAB, grad, 0.0), column < STRIDE)


def cross_entropy_rows(
    logits: Tensor, vocab: int, labels: Tensor, losses: Tensor, ignore_index: int, need_grad: bool
) -> None:
    """Fills `losses`, and if `need_grad` turns the first `vocab` columns of `logits` into their gradient.

    All three tensors are contiguous. The columns past `vocab` may hold anything, and their gradient is 0.
    """
    if runs_triton(logits):
        block = min(max(power_of_two(vocab), 32 * PER_THREAD), WIDEST_BLOCK)
        sizes = vocab, logits.shape[1], block, 16 // logits.element_size()
        cross_entropy_kernel[(len(logits),)](
            logits, labels, losses, ignore_index, need_grad, *sizes, num_warps=block // (32 * PER_THREAD)
        )
        return
    ignored = labels[:, None] == ignore_index
    targets = labels[:, None].masked_fill(ignored, 0)
    log_p = logits[:, :vocab].log_softmax(-1, dtype=torch.float32)
    losses.copy_(log_p.gather(1, targets).neg_().masked_fill_(ignored, 0)[:, 0])
    if need_grad:
        grad = log_p.exp_().scatter_add_(1, targets, log_p.new_full(targets.shape, -1))
        logits[:, :vocab] = grad.masked_fill_(ignored, 0)
        logits[:, vocab:] = 0


def chunk_rows(rows: int, row_bytes: int, on_gpu: bool) -> int:
    """How many rows a chunk has: about the same in each, and a multiple of a GEMM's tile where that fits."""
    budget, fewest = GPU_CHUNKS if on_gpu else CPU_CHUNKS
    size = ceil_div(rows, max(fewest, ceil_div(rows * row_bytes, budget)))
    tile = min(128, power_of_two(size // 8))
    return max(1, min(ceil_div(size, tile) * tile, (rows - 1) // (fewest - 1)))


def _check_labels(labels: Tensor, counted: Tensor, vocab: int) -> None:
    wrong = counted & (labels.clamp(0, vocab - 1) != labels)
    remedy = f"Labels must lie in [0, {vocab}) or equal ignore_index."
    if labels.is_cuda:
        torch._assert_async(~wrong.any(), f"A label is out of range. {remedy}")
    elif wrong.any():
        raise ParcompError(f"The label {int(labels[wrong][0])} is out of range. {remedy}")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    need_input: bool,
    need_weight: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The summed loss, the count of labels, and that sum's gradients for `x`, weight and bias.

    The last two are fp32. A gradient that is not needed is `None`.
    """
    inputs = as_matrix(x)
    rows, vocab = len(inputs), len(weight)
    labels = labels.reshape(rows).contiguous()
    counted = labels != ignore_index
    _check_labels(labels, counted, vocab)

    stride = ceil_div(vocab, ROW_ALIGNMENT) * ROW_ALIGNMENT
    if vocab * x.element_size() % 16:
        # cuBLAS is four times slower on such a size even with aligned strides, which is worth a copy.
        weight = F.pad(weight, (0, 0, 0, stride - vocab))
        bias = None if bias is None else F.pad(bias, (0, stride - vocab))
    losses = x.new_empty(rows, dtype=torch.float32)
    dx = x.new_empty(x.shape) if need_input else None
    # The first chunk's GEMM overwrites dw, so it needs zeros only where there is no chunk.
    dw = (losses.new_empty if rows else losses.new_zeros)(weight.shape) if need_weight else None
    db = losses.new_zeros(vocab) if need_weight and bias is not None else None
    size = chunk_rows(rows, stride * x.element_size(), x.is_cuda)
    buffer = x.new_empty((size, stride))
    for start in range(0, rows, size):
        chunk = slice(start, start + size)
        padded = buffer[: rows - start]
        logits = padded[:, : len(weight)]
        if bias is None:
            torch.mm(inputs[chunk], weight.t(), out=logits)
        else:
            torch.addmm(bias, inputs[chunk], weight.t(), out=logits)
        cross_entropy_rows(
            padded, vocab, labels[chunk], losses[chunk], ignore_index, need_input or need_weight
        )
        if dx is not None:
            matmul_into(as_matrix(dx)[chunk], logits, weight)
        if dw is not None:
            matmul_into(dw, logits.t(), inputs[chunk], accumulate=start > 0)
        if db is not None:
            db += logits[:, :vocab].sum(0, dtype=torch.float32)
    return losses.sum(), counted.sum(dtype=torch.float32), dx, None if dw is None else dw[:vocab], db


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
    scale_kernel[(ceil_div(size, SCALE_BLOCK),)](gradient.contiguous(), scale, out, size, SCALE_BLOCK)
    return out
