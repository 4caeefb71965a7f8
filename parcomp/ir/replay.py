"""Which steps of a placed program a CUDA graph can stand for."""

import torch
from torch.fx import Node

from parcomp.ir.graph import aten, is_item, is_view, packet
from parcomp.ir.operators import is_kernel, is_random
from parcomp.ir.program import Program, Segment
from parcomp.plan import Plan

# A graph repeats kernels, and not the Python around them. So only what is known never to read a tensor on
# the host is listed: these families of parcomp's kernels, these operators, elementwise ones and views.
_KERNELS = (
    *("linear", "rms_norm", "layer_norm", "rotary", "split_rotary", "gated"),
    *("norm_rotary", "activation", "join_gradients", "fp8", "to_fp8"),
)
_EXACTLY = ("attention", "attention_backward")
_NEVER = ("linear_cross_entropy",)
_OPERATORS = (
    *(aten.cat, aten.stack, aten.constant_pad_nd, aten.slice_backward, aten.select_backward),
    *(aten.clone, aten._to_copy, aten.zeros_like, aten.new_zeros, aten.masked_fill),
    *(aten.sum, aten.mean, aten.mm, aten.bmm, aten._softmax, aten._softmax_backward_data),
)
# It reads its value on the host, and has no tag that says so.
_WAITING = (aten.masked_fill.Tensor,)


def replayable_steps(program: Program, plan: Plan) -> frozenset[int]:
    """A training call's layers that draw nothing, communicate nothing and stay on the device."""
    is_plain = plan.tp == plan.cp == plan.ep == plan.pp == plan.live_calls == 1
    is_plain = is_plain and plan.offload in ("auto", "none") and plan.kernels != "te"
    if plan.cuda_graphs == "none" or not is_plain or not any(program.reached):
        return frozenset()
    if any(segment.offloaded for segment in program.segments):
        return frozenset()
    outside = {step.segment for step in program.steps if step.layer is None}
    able = {segment for segment in program.segments if segment not in outside and _is_fixed(segment)}
    return frozenset(index for index, step in enumerate(program.steps) if step.segment in able)


def _is_fixed(segment: Segment) -> bool:
    has_kernels = not all(is_item(node) or is_view(node) for node in segment.forward)
    return has_kernels and all(map(_repeats, (*segment.forward, *segment.backward)))


def _repeats(node: Node) -> bool:
    if is_item(node):
        return True
    if is_random(node) or node.target in _WAITING:
        return False
    if is_kernel(node):
        name = packet(node).__name__
        return name in _EXACTLY or (name.startswith(_KERNELS) and not name.startswith(_NEVER))
    if getattr(node.target, "namespace", None) != "aten":
        return False
    tags = node.target.tags  # type: ignore[union-attr]
    is_listed = is_view(node) or packet(node) in _OPERATORS or torch.Tag.pointwise in tags
    return is_listed and torch.Tag.data_dependent_output not in tags
