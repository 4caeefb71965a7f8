"""Reorders backward so that a step's collectives run behind GEMMs. Their own order never changes.

A column-parallel linear then goes: start gathering its input again, the input's gradient, start
reduce-scattering that, and the weight's gradient.
"""

from dataclasses import replace

from torch.fx import Node

from parcomp.ir.exchanges import communicates, is_collective
from parcomp.ir.graph import ancestors, aten, is_item, packet
from parcomp.ir.operators import ops
from parcomp.ir.operators_experts import GROUPED_GEMMS
from parcomp.ir.operators_fp8 import GEMMS as FP8_GEMMS
from parcomp.ir.program import Program, Segment

_GEMMS = (
    *(ops.linear, ops.linear_input_grad, ops.linear_weight_grad, *FP8_GEMMS, *GROUPED_GEMMS),
    *(aten.mm, aten.addmm, aten.bmm, aten._grouped_mm, aten.convolution_backward),
)


def overlap_collectives(program: Program) -> Program:
    return program.map_segments(overlap_segment)


def overlap_segment(segment: Segment) -> Segment:
    order = list(segment.backward)
    collectives = [node for node in order if is_collective(node)]
    for node in collectives:
        if node in segment.placements:
            _start_early(order, node, segment)
    # From the last, so that a GEMM which has been moved is not moved on to the next collective.
    for node in reversed(collectives):
        if node not in segment.placements:
            _follow_with_weight_gradient(order, node, segment)
    return replace(segment, backward=tuple(order))


def _since_last_collective(order: list[Node], node: Node) -> list[Node]:
    before = order[: order.index(node)]
    start = max((i + 1 for i, x in enumerate(before) if communicates(x)), default=0)
    return before[start:]


def _start_early(order: list[Node], collective: Node, segment: Segment) -> None:
    """Moves a recomputed collective, with what it needs, ahead of the last GEMM that it does not need."""
    stretch = _since_last_collective(order, collective)
    needed = ancestors([collective], stop=lambda x: x is not collective and x not in stretch)
    gemms = [i for i, x in enumerate(stretch) if packet(x) in _GEMMS and x not in needed]
    if not gemms:
        return
    moved = [x for x in stretch[gemms[-1] :] if x in needed or (is_item(x) and x.args[0] in needed)]
    if all(x in segment.placements for x in moved):
        _move(order, [*moved, collective], stretch[gemms[-1]], after=False)


def _follow_with_weight_gradient(order: list[Node], collective: Node, segment: Segment) -> None:
    """Moves the last GEMM on which only a weight's gradient depends to just after the collective starts."""
    stretch, running = _since_last_collective(order, collective), set(order)
    for gemm in (x for x in reversed(stretch) if packet(x) in _GEMMS and x not in segment.placements):
        moved = [gemm]
        for x in stretch[stretch.index(gemm) + 1 :]:
            moved += [x] * any(source in moved for source in x.all_input_nodes)
        is_leaf = all(user in moved for x in moved for user in x.users if user in running)
        if is_leaf and not any(x in segment.input_grads or x in segment.byproducts for x in moved):
            _move(order, moved, collective, after=True)
            return


def _move(order: list[Node], moved: list[Node], mark: Node, after: bool) -> None:
    for node in moved:
        order.remove(node)
    at = order.index(mark) + after
    order[at:at] = moved
