"""The operators of a mixture of experts. The exchanges stand for methods of `runtime.experts.Experts`.

How many rows a rank receives depends on every rank's tokens. From `dispatch` to `combine`, a value's type has
the count of an even load, which is what this rank sent. That is only for prices: nothing between the two is
told a size, and every kernel there reads it from its arguments.
"""

from typing import Any

import torch
from torch import Tensor

from parcomp.ir.operators import DESTINATIONS, GIVES_OUTPUT, define, like, ops


def _routes(choices: Tensor, experts: int) -> tuple[Tensor, ...]:
    order, places = (choices.new_empty(x, dtype=torch.int64) for x in ((choices.numel(),), choices.shape))
    return order, places, choices.new_empty(experts, dtype=torch.int32)


define("route(Tensor choices, int experts) -> (Tensor, Tensor, Tensor)", _routes)
define(
    "permute(Tensor x, Tensor order, Tensor places) -> Tensor",
    lambda x, order, places: x.new_empty((order.shape[0], x.shape[1])),
    lambda ctx, grad: (ops.unpermute(grad, *ctx.args[1:]),),
)
define(
    "unpermute(Tensor rows, Tensor order, Tensor places) -> Tensor",
    lambda rows, order, places: rows.new_empty((places.shape[0], rows.shape[1])),
    lambda ctx, grad: (ops.permute(grad, *ctx.args[1:]),),
)
define(
    "reorder(Tensor x, Tensor order, Tensor places) -> Tensor",
    like,
    lambda ctx, grad: (ops.reorder(grad, ctx.args[2], ctx.args[1]),),
)


def _grouped_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight, *rest = ctx.args
    return ops.grouped_input_grad(grad, weight, *rest), ops.grouped_weight_grad(grad, x, *rest)


define(
    "grouped_linear(Tensor x, Tensor weight, Tensor ends, bool transposed) -> Tensor",
    lambda x, weight, ends, transposed: x.new_empty((x.shape[0], weight.shape[2 if transposed else 1])),
    _grouped_derivative,
)
define(
    "grouped_input_grad(Tensor grad, Tensor weight, Tensor ends, bool transposed) -> Tensor",
    lambda x, weight, ends, transposed: x.new_empty((x.shape[0], weight.shape[1 if transposed else 2])),
)
define(
    "grouped_weight_grad(Tensor grad, Tensor x, Tensor ends, bool transposed) -> Tensor",
    lambda grad, x, ends, transposed: x.new_empty(
        (ends.shape[0], *(grad.shape[1], x.shape[1])[:: -1 if transposed else 1])
    ),
)
define(
    "gated_rows(Tensor gate_up, Tensor scales, str activation) -> Tensor",
    lambda gate_up, *_: gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2)),
    lambda ctx, grad: ops.gated_rows_backward(grad, *ctx.args),
)
define(
    "gated_rows_backward(Tensor grad, Tensor gate_up, Tensor scales, str activation) -> (Tensor, Tensor)",
    lambda grad, gate_up, scales, _: (like(gate_up), like(scales)),
)
DESTINATIONS[ops.grouped_weight_grad, 0] = "out"
GIVES_OUTPUT[ops.gated_rows] = ops.gated_rows_backward

define(
    "count_rows(Tensor ends, int ranks) -> Tensor",
    lambda ends, ranks: ends.new_empty((2, ranks, ends.shape[0] // ranks), dtype=torch.int64),
)
define(  # `sent` gives only the nominal number of rows.
    "regroup(Tensor traffic, Tensor sent) -> (Tensor, Tensor, Tensor)",
    lambda traffic, sent: (like(sent), like(sent), sent.new_empty(traffic.shape[2], dtype=torch.int32)),
)
define("dispatch(Tensor x, Tensor traffic) -> Tensor", like, lambda ctx, g: (ops.combine(g, ctx.args[1]),))
define("combine(Tensor x, Tensor traffic) -> Tensor", like, lambda ctx, g: (ops.dispatch(g, ctx.args[1]),))

# What a model calls, by name, since the second is defined only once transformers has loaded it.
TRACED_GROUPED_GEMMS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
GROUPED_GEMMS = (ops.grouped_linear, ops.grouped_input_grad, ops.grouped_weight_grad)
# Ranks that meet in these have calls and placements of their own, so none of them is ever recomputed.
EXPERT_COLLECTIVES = (ops.count_rows, ops.dispatch, ops.combine)
EXPERT_EXCHANGES = (*EXPERT_COLLECTIVES, ops.regroup)
