"""A call or more of every operator in the table of sharding rules."""

from typing import NamedTuple

import torch
import transformers.integrations.moe  # noqa: F401 (registers its grouped GEMM)

from parcomp.ir.graph import aten
from parcomp.ir.operators import ops


class T(NamedTuple):
    """A tensor that each trial draws anew: positive floats, or whole numbers below `below`."""

    shape: tuple[int, ...]
    below: int = 0
    dtype: torch.dtype = torch.float32


def F(*shape):
    return T(shape)


def N(below, *shape):
    return T(shape, below, torch.int64)


def B(*shape):
    return T(shape, 2, torch.bool)


X, ROW = F(4, 3, 6), F(6)
IMAGE, CHANNELS = F(4, 6, 5, 5), [F(6)] * 4
OFFSETS = torch.tensor([2, 2, 6], dtype=torch.int32)
ATTEND = None, True, 0, 0.5, 0.0, 0.0
LOSS = -100, True, True
UNARY = "neg clone contiguous detach gelu silu mish leaky_relu log_sigmoid hardswish zeros_like ones_like t"
REDUCTIONS = "amax amin argmax argmin"

# (operator, positional arguments), and after them a dictionary of keywords where there are any.
SAMPLES = [
    (ops.linear.default, X, F(8, 6), F(8), None, False),
    (ops.linear.default, F(1, 7, 6), F(6, 8), None, None, True),
    (aten.linear.default, X, F(8, 6), F(8)),
    (aten.matmul.default, F(4, 1, 5, 6), F(6, 6, 7)),
    (aten.matmul.default, X, F(6, 6)),
    (aten.mm.default, F(5, 6), F(6, 7)),
    (aten.bmm.default, X, F(4, 6, 5)),
    (aten.addmm.default, F(7), F(5, 6), F(6, 7)),
    (aten.baddbmm.default, F(4, 1, 5), X, F(4, 6, 5), {"beta": 0.5, "alpha": 2.0}),
    (aten.einsum.default, "bqd,bkd->bqk", [X, F(4, 5, 6)]),
    (aten.einsum.default, "...d,dd,e->...", [X, F(6, 6), F(5)]),
    (aten.conv1d.default, F(4, 6, 7), F(6, 1, 3), F(6), [1], [0], [1], 6),
    (aten.conv2d.default, IMAGE, F(8, 6, 3, 3), F(8), [1, 1], [1, 1]),
    (aten.conv3d.default, F(4, 6, 3, 3, 3), F(4, 6, 1, 3, 3)),
    (aten._grouped_mm.default, F(6, 24), F(3, 24, 24), OFFSETS),
    (torch.ops.transformers.grouped_mm_fallback.default, F(6, 8), F(3, 8, 7), OFFSETS),
    (aten.embedding.default, F(11, 6), N(11, 4, 3), 7),
    (ops.linear_cross_entropy.default, X, F(11, 6), F(11), N(11, 4, 3), *LOSS, 1.0, 0.0, None),
    (ops.linear_cross_entropy.default, X, F(7, 6), None, N(7, 4, 3), 2, True, True, 0.5, 3.0, None),
    (ops.attention.default, F(2, 5, 12, 4), F(2, 5, 6, 4), F(2, 5, 6, 4), *ATTEND),
    (ops.attention.default, F(1, 5, 6, 4), F(1, 5, 2, 4), F(1, 5, 2, 4), *ATTEND),
    (ops.attention.default, F(2, 5, 6, 4), F(2, 5, 1, 4), F(2, 5, 1, 4), *ATTEND),
    (aten.scaled_dot_product_attention.default, F(4, 6, 5, 4), F(4, 6, 7, 4), F(4, 6, 7, 8), F(4, 1, 5, 7)),
    (aten.scaled_dot_product_attention.default, F(4, 6, 5, 4), F(4, 6, 5, 4), F(4, 6, 5, 4), F(1, 6, 5, 5)),
    (
        aten.scaled_dot_product_attention.default,
        *(F(1, 12, 5, 4), F(1, 2, 5, 4), F(1, 2, 5, 4), {"is_causal": True, "enable_gqa": True}),
    ),
    (ops.rotary.default, F(2, 5, 6, 4), F(2, 5, 4), F(2, 5, 4)),
    (ops.rotary.default, F(2, 5, 6, 4), F(1, 5, 4), F(1, 5, 4)),
    (aten.repeat_interleave.self_int, F(4, 6, 5), 2, 1),
    (ops.rms_norm.default, X, ROW, 1e-5, 1.0),
    (ops.layer_norm.default, X, ROW, ROW, 1e-5),
    (aten.layer_norm.default, X, [3, 6], F(3, 6), F(3, 6)),
    (aten.rms_norm.default, X, [6], ROW),
    (aten.batch_norm.default, IMAGE, *CHANNELS, False, 0.1, 1e-5, False),
    (aten.batch_norm.default, IMAGE, *CHANNELS[:2], None, None, True, 0.1, 1e-5, False),
    (aten._native_batch_norm_legit_functional.default, IMAGE, *CHANNELS, True, 0.1, 1e-5),
    *((op.default, IMAGE, [2, 2]) for op in (aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d)),
    *((op.default, IMAGE) for op in (aten.tril, aten.triu)),
    (aten.add.Tensor, X, F(3, 1), {"alpha": 2}),
    (aten.add.Tensor, X, 1.5),
    (aten.sub.Tensor, F(1, 7, 6), F(7, 6)),
    (aten.mul.Tensor, X, F(4, 3, 1)),
    (aten.mul.Tensor, X, 2.0),
    (aten.div.Tensor, X, ROW),
    (aten.div.Tensor_mode, X, ROW, {"rounding_mode": "floor"}),
    (aten.masked_fill.Scalar, X, B(4, 3, 1), 0),
    (aten.masked_fill.Scalar, X, B(6), 2.0),
    *((aten._to_copy.default, X, {"dtype": dtype}) for dtype in (torch.float64, torch.bfloat16, torch.int64)),
    *((getattr(aten, name).default, F(4, 6)) for name in UNARY.split()),
    (ops.gated_pair.default, X, X, "silu"),
    (aten.rsub.Scalar, X, 1.0),
    (aten.where.self, B(3, 6), X, ROW),
    (aten.floor_divide.default, N(50, 4, 6), 3),
    (aten.full_like.default, X, 3.0),
    (aten.expand_as.default, F(3, 1), X),
    (aten.dropout.default, X, 0.5, False),
    *((op.default, X) for op in (aten.rand_like, aten.randn_like, aten.empty_like)),
    *((op.default, X, [2, 3]) for op in (aten.new_zeros, aten.new_ones, aten.new_empty)),
    (aten.new_full.default, X, [2, 3], 2.0),
    (aten.sum.default, X),
    (aten.sum.dim_IntList, X, [0, 1]),
    (aten.sum.dim_IntList, X, [-1], True),
    (aten.mean.default, X),
    (aten.mean.dim, X, [1]),
    (aten.select.int, X, 1, -1),
    (aten.unbind.int, X, 1),
    *((getattr(aten, name).default, X, [1] if name[1] == "m" else 1) for name in REDUCTIONS.split()),
    *((op.dim, X, -1, True) for op in (aten.max, aten.min)),
    (aten.max.other, X, ROW),
    *((op.correction, X, [1]) for op in (aten.var, aten.std)),
    (aten.logsumexp.default, X, [0]),
    (aten.linalg_vector_norm.default, X, 2, [-1], True),
    *((op.dim, B(4, 3, 6), 1) for op in (aten.any, aten.all)),
    *((op.int, X, dim) for op in (aten.softmax, aten.log_softmax) for dim in (0, -1)),
    *((op.default, X, -1) for op in (aten.cumsum, aten.sort, aten.argsort, aten.glu)),
    (aten.topk.default, X, 2),
    (aten.gather.default, X, 2, N(6, 4, 3, 2)),
    (aten.gather.default, F(4, 5, 6), 2, N(6, 4, 1, 2)),
    (aten.scatter.value, X, 2, N(6, 4, 3, 2), 0.0),
    (aten.scatter.value, F(4, 5, 6), 2, N(6, 4, 1, 2), 0.0),
    (aten.scatter_add.default, X, 1, N(3, 4, 2, 6), F(4, 2, 6)),
    (aten.flip.default, X, [1]),
    (aten.cat.default, [X, F(4, 2, 6)], 1),
    (aten.cat.default, [X, X], -1),
    (aten.stack.default, [X, X], -1),
    (aten.stack.default, [X, X], 1),
    (aten.pad.default, X, [0, 0, 1, 2], "constant", 2.0),
    (aten.constant_pad_nd.default, X, [1, -1]),
    (aten.index.Tensor, F(5, 6), [N(5, 4, 3)]),
    (aten.index.Tensor, X, [None, N(3, 7)]),
    (aten.index_select.default, X, 2, N(6, 7)),
    (aten.index_add.default, F(5, 6), 0, N(5, 7), F(7, 6)),
    (aten.index_copy.default, F(4, 6), 0, torch.tensor([2, 0, 3]), F(3, 6)),
    (aten.reshape.default, X, [12, 6]),
    (aten.reshape.default, F(12, 24), [4, 3, 2, 6, 2]),
    (aten.reshape.default, F(4, 6, 1, 4), [1, 4, 24]),
    (aten.reshape.default, F(4, 6), [6, 4]),
    *((aten.unsqueeze.default, X, dim) for dim in (0, 1, -1)),
    (aten.unflatten.int, F(4, 24), 1, [6, -1]),
    (aten.transpose.int, X, 0, 1),
    (aten.transpose.int, X, -1, 1),
    (aten.permute.default, X, [2, 0, 1]),
    *((op.default, F(4, 6)) for op in (aten.mT, aten.numpy_T)),
    (aten.expand.default, F(4, 1, 6), [4, 4, 7, -1]),
    (aten.expand.default, F(1, 1, 6), [4, 3, 6]),
    (aten.slice.Tensor, F(4, 24), 1, 8, 20),
    (aten.slice.Tensor, F(4, 24), -1, 1, 2**63 - 1, 2),
    (aten.slice.Tensor, F(12, 6), 0, None, -2),
    (aten.split.Tensor, F(4, 24), 12, 1),
    (aten.split_with_sizes.default, F(4, 24), [16, 4, 4], -1),
    (aten.chunk.default, F(4, 3, 24), 2, -1),
]
