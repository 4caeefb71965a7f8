"""The operators of fp8 compute. They enter a graph after differentiation, and so have no derivatives.

A cast gives a tensor by rows and by columns. The type of the second leaves out its padding.
"""

import math

import torch
from torch import Tensor

from parcomp.ir.operators import DESTINATIONS, define, ops, per_row
from parcomp.kernels.fp8 import FORWARD, GRADIENT


def _scale(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


def _cast(x: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows = x.shape[:-1]
    return x.new_empty((*rows, width), dtype=dtype), x.new_empty((width, math.prod(rows)), dtype=dtype)


def _product(left: Tensor, left_scale: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[0]), dtype=torch.bfloat16)


define("fp8_scale(Tensor x, ScalarType dtype) -> Tensor", _scale)
define(
    "to_fp8(Tensor x, Tensor scale, ScalarType dtype) -> (Tensor, Tensor)",
    lambda x, scale, dtype: _cast(x, x.shape[-1], dtype),
)
define(
    "rms_norm_fp8_scale(Tensor x, Tensor weight, float eps, float offset) -> (Tensor, Tensor)",
    lambda x, *_: (_scale(x), per_row(x)),
)
define(
    "rms_norm_to_fp8(Tensor x, Tensor weight, Tensor rstd, Tensor scale, float offset) -> (Tensor, Tensor)",
    lambda x, *_: _cast(x, x.shape[-1], FORWARD),
)
define("gated_fp8_scale(Tensor gate_up, str activation) -> Tensor", _scale)
define(
    "gated_to_fp8(Tensor gate_up, Tensor scale, str activation) -> (Tensor, Tensor)",
    lambda gate_up, *_: _cast(gate_up, gate_up.shape[-1] // 2, FORWARD),
)
define("gated_backward_fp8_scale(Tensor grad, Tensor gate_up, str activation) -> Tensor", _scale)
# `output_scale` is that of the gate's own cast, which this call may come to repeat.
define(
    "gated_backward_to_fp8(Tensor grad, Tensor gate_up, Tensor scale, Tensor? output_scale, str activation)"
    " -> (Tensor, Tensor)",
    lambda grad, gate_up, *_: _cast(gate_up, gate_up.shape[-1], GRADIENT),
)
_HEADS = "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor cos, Tensor sin"
define(f"split_rotary_backward_fp8_scale({_HEADS}) -> Tensor", _scale)
define(
    f"split_rotary_backward_to_fp8({_HEADS}, Tensor scale) -> (Tensor, Tensor)",
    lambda q, k, *_: _cast(
        q.new_empty((*q.shape[:2], 1)), (q.shape[2] + 2 * k.shape[2]) * q.shape[3], GRADIENT
    ),
)

define("fp8_transpose(Tensor weight) -> Tensor", lambda weight: weight.new_empty(weight.shape[::-1]))
define(
    "from_fp8(Tensor weight, Tensor scale) -> Tensor",
    lambda weight, _: weight.new_empty(weight.shape, dtype=torch.bfloat16),
)

define(
    "fp8_linear(Tensor x, Tensor x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? residual)"
    " -> Tensor",
    _product,
)
define(
    "fp8_linear_input_grad(Tensor grad, Tensor grad_scale, Tensor weight, Tensor weight_scale) -> Tensor",
    _product,
)
define(
    "fp8_linear_weight_grad(Tensor left, Tensor left_scale, Tensor right, Tensor right_scale) -> Tensor",
    _product,
)
DESTINATIONS[ops.fp8_linear_weight_grad, 0] = "out"

GEMMS = (ops.fp8_linear, ops.fp8_linear_input_grad, ops.fp8_linear_weight_grad)
# Those whose first result is a scale.
SCALES = (
    *(ops.fp8_scale, ops.rms_norm_fp8_scale, ops.gated_fp8_scale),
    *(ops.gated_backward_fp8_scale, ops.split_rotary_backward_fp8_scale),
)
# Their kernels can be told to write `only` one of their results.
CASTS = (
    *(ops.to_fp8, ops.rms_norm_to_fp8, ops.gated_to_fp8),
    *(ops.gated_backward_to_fp8, ops.split_rotary_backward_to_fp8),
)
