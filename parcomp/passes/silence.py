"""A backward for a call of whose outputs only some got a gradient.

The others are sent zeros, and zero times an infinite derivative is NaN where eager PyTorch would never have
gone. So a value that comes from those zeros alone is set to zero before it meets a real gradient.
"""

from collections.abc import Collection
from dataclasses import replace

from torch.fx import Node

from parcomp.ir.graph import is_item, packet
from parcomp.ir.operators_experts import ops
from parcomp.ir.program import Program, Segment


def silence(program: Program, given: Collection[int]) -> Program:
    """`given` are the outputs that have a gradient. What forward saves, and the schedule, stay the same."""
    live = {program.outputs[index] for index in given}
    variants: dict[object, tuple[Segment, set[Node]]] = {}
    steps = []
    for step in reversed(program.steps):
        fed = tuple(value in live for value in step.outputs)
        if (step.segment, fed) not in variants:
            variants[step.segment, fed] = _silenced(step.segment, fed)
        segment, reached = variants[step.segment, fed]
        live.update(x for x, grad in zip(step.inputs, segment.input_grads, strict=True) if grad in reached)
        steps.append(replace(step, segment=segment))
    return replace(program, steps=tuple(reversed(steps)))


def _silenced(segment: Segment, fed: tuple[bool, ...]) -> tuple[Segment, set[Node]]:
    """The segment with its zeros marked, and the nodes that a real gradient reaches."""
    from_any = {x for x in segment.cotangents if x is not None}
    reached = {x for x, is_fed in zip(segment.cotangents, fed, strict=True) if x is not None and is_fed}
    for node in segment.backward:
        for found in (from_any, reached):
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        if packet(node) is ops.dispatch:  # It brings other ranks' gradients, whatever this one sends.
            reached.add(node)
    zeroed = frozenset(
        node
        for node in segment.backward
        if node in from_any and node not in reached and not any(map(is_item, node.users))
        if node in segment.gradients or not reached.isdisjoint(node.users)
    )
    return (replace(segment, zeroed=zeroed) if zeroed else segment), reached
