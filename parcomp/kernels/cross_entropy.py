"""The output projection fused with cross-entropy, a chunk of rows at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.kernels.linear import linear, matmul_into
from parcomp.kernels.rows import as_matrix, rounded


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    need_input: bool,
    need_weight: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The summed loss, the count of labels, and that sum's gradients for `x`, weight and bias."""
    rows, labels = as_matrix(x), labels.reshape(-1)
    counted = labels != ignore_index
    loss = x.new_zeros((), dtype=torch.float32)
    dx = x.new_empty(x.shape) if need_input else None
    dw = weight.new_zeros(weight.shape, dtype=torch.float32) if need_weight else None
    db = bias.new_zeros(bias.shape, dtype=torch.float32) if need_weight and bias is not None else None
    size = max(1, min(256, -(-len(rows) // 4)))
    for start in range(0, len(rows), size):
        chunk = slice(start, start + size)
        log_p = linear(rows[chunk], weight, bias).float().log_softmax(-1)
        loss += F.nll_loss(log_p, labels[chunk], ignore_index=ignore_index, reduction="sum")
        keep = counted[chunk, None]
        grad = log_p.exp().scatter_add_(1, labels[chunk, None] * keep, -keep.float())
        grad = grad.masked_fill_(~keep, 0).to(x.dtype)
        if dx is not None:
            matmul_into(as_matrix(dx)[chunk], grad, weight)
        if dw is not None:
            matmul_into(dw, grad.t(), rows[chunk], accumulate=True)
        if db is not None:
            db += grad.sum(0, dtype=torch.float32)
    return loss, counted.sum(dtype=torch.float32), dx, dw, db


def scale_gradient(gradient: Tensor, scale: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """`gradient * scale`, taken in fp32: in `dtype`, or written into `out`."""
    return rounded(gradient.float() * scale, dtype, out)
