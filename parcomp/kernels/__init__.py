"""Operators that generated code calls: Triton on GPUs, a plain PyTorch twin elsewhere.

Every result is fresh and contiguous, and no input changes, unless the caller passes a result's place,
`overwrite` or `add_to_input`.
"""

from parcomp.kernels import te
from parcomp.kernels.activation import activation, activation_backward, activation_backward_and_output
from parcomp.kernels.attention import attention, attention_backward, attention_mask
from parcomp.kernels.attention_share import share_attention, share_attention_backward
from parcomp.kernels.cross_entropy import linear_cross_entropy
from parcomp.kernels.dropout import dropout_add, dropout_backward
from parcomp.kernels.embedding import embedding_grad
from parcomp.kernels.fp8 import fp8_scale, to_fp8
from parcomp.kernels.fp8_gated import (
    gated_backward_fp8_scale,
    gated_backward_to_fp8,
    gated_backward_to_fp8_and_output,
    gated_fp8_scale,
    gated_to_fp8,
)
from parcomp.kernels.fp8_linear import fp8_linear, fp8_linear_input_grad, fp8_linear_weight_grad
from parcomp.kernels.fp8_norm import rms_norm_fp8_scale, rms_norm_to_fp8
from parcomp.kernels.fp8_rotary import split_rotary_backward_fp8_scale, split_rotary_backward_to_fp8
from parcomp.kernels.fp8_weights import fp8_transpose, from_fp8
from parcomp.kernels.gated import (
    gated,
    gated_backward,
    gated_backward_and_output,
    gated_pair,
    gated_pair_backward,
)
from parcomp.kernels.gated_rows import gated_rows, gated_rows_backward, gated_rows_backward_and_output
from parcomp.kernels.grouped import grouped_input_grad, grouped_linear, grouped_weight_grad
from parcomp.kernels.layer_norm import layer_norm, layer_norm_backward, layer_norm_backward_and_output
from parcomp.kernels.linear import linear, linear_bias_grad, linear_input_grad, linear_weight_grad
from parcomp.kernels.linear_gated import linear_gated, linear_gated_backward_and_output
from parcomp.kernels.norm_add import rms_norm_add
from parcomp.kernels.norm_rotary import norm_rotary, norm_rotary_backward
from parcomp.kernels.opaque import opaque_backward
from parcomp.kernels.permute import permute, reorder, route, unpermute
from parcomp.kernels.rms_norm import rms_norm, rms_norm_backward, rms_norm_backward_and_output
from parcomp.kernels.rotary import rotary, rotary_backward, split_rotary, split_rotary_backward
from parcomp.kernels.scale import scale_gradient
from parcomp.kernels.strips import join_gradients

__all__ = [
    "activation",
    "activation_backward",
    "activation_backward_and_output",
    "attention",
    "attention_backward",
    "attention_mask",
    "dropout_add",
    "dropout_backward",
    "embedding_grad",
    "fp8_linear",
    "fp8_linear_input_grad",
    "fp8_linear_weight_grad",
    "fp8_scale",
    "fp8_transpose",
    "from_fp8",
    "gated",
    "gated_backward",
    "gated_backward_and_output",
    "gated_backward_fp8_scale",
    "gated_backward_to_fp8",
    "gated_backward_to_fp8_and_output",
    "gated_fp8_scale",
    "gated_pair",
    "gated_pair_backward",
    "gated_rows",
    "gated_rows_backward",
    "gated_rows_backward_and_output",
    "gated_to_fp8",
    "grouped_input_grad",
    "grouped_linear",
    "grouped_weight_grad",
    "join_gradients",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_backward_and_output",
    "linear",
    "linear_bias_grad",
    "linear_cross_entropy",
    "linear_gated",
    "linear_gated_backward_and_output",
    "linear_input_grad",
    "linear_weight_grad",
    "norm_rotary",
    "norm_rotary_backward",
    "opaque_backward",
    "permute",
    "reorder",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_backward",
    "rms_norm_backward_and_output",
    "rms_norm_fp8_scale",
    "rms_norm_to_fp8",
    "rotary",
    "rotary_backward",
    "route",
    "scale_gradient",
    "share_attention",
    "share_attention_backward",
    "split_rotary",
    "split_rotary_backward",
    "split_rotary_backward_fp8_scale",
    "split_rotary_backward_to_fp8",
    "te",
    "to_fp8",
    "unpermute",
]
