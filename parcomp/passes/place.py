"""Says of each value that backward needs whether it is kept, recomputed or offloaded."""

import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch.fx import Node

from parcomp.ir.exchanges import GATHERS
from parcomp.ir.graph import ancestors, arguments, aten, is_check, is_item, is_view, packet
from parcomp.ir.operators import ATTENDING, GIVES_OUTPUT, is_random, ops
from parcomp.ir.operators_experts import EXPERT_COLLECTIVES
from parcomp.ir.operators_fp8 import SCALES
from parcomp.ir.program import Placement, Program, Segment


class Policy(enum.Enum):
    NONE = "none"
    CHEAP = "auto"
    FULL = "full"


# One pass over memory makes these again, from a value that their own backward needs in any case.
_NEARLY_FREE = (
    *(ops.rms_norm, ops.layer_norm, ops.gated, ops.gated_pair, ops.activation, aten.gelu, aten.silu),
    *(ops.gated_rows, ops.permute),
)
_NEARLY_FREE_CASTS = (ops.rms_norm_to_fp8, ops.gated_to_fp8)


# A value as its operator, the number of that call among the operator's, and which result it is. Unlike a
# position in the graph, that is the same on tensor-parallel ranks whose parts differ in size.
Key = tuple[str, int, int]


class Changes(NamedTuple):
    """The values that a step does not keep though its policy would."""

    recomputed: frozenset[Key] = frozenset()
    offloaded: frozenset[Key] = frozenset()
    chunk_bytes: int = 0  # of a fused loss's logits, or 0 for the kernel's own choice


Recipe = tuple[Changes, ...]  # for each step, or empty where there are none


def place_activations(program: Program, recompute: str | int, recipe: Recipe = ()) -> Program:
    placed = functools.cache(place_segment)
    chosen = zip(policies(program, recompute), recipe or [Changes()] * len(program.steps), strict=True)
    steps = (replace(s, segment=placed(s.segment, *x)) for s, x in zip(program.steps, chosen, strict=True))
    return replace(program, steps=tuple(steps))


def policies(program: Program, recompute: str | int) -> list[Policy]:
    """Each step's. A number recomputes the first so many layers. "full" is all, or a model without any."""
    if recompute in ("auto", "none"):
        return [Policy(recompute)] * len(program.steps)
    layers = program.storage.layers
    whole = set(layers[:recompute] if isinstance(recompute, int) else layers)
    everything = recompute == "full" and not layers
    return [Policy.FULL if step.layer in whole or everything else Policy.NONE for step in program.steps]


def place_segment(segment: Segment, policy: Policy, changes: Changes) -> Segment:
    placements = by_policy(segment, policy)
    for node, key in keys(segment).items():
        if placements.get(node) is not Placement.RECOMPUTE and key in changes.offloaded:
            placements[node] = Placement.OFFLOAD
        elif node in placements and key in changes.recomputed and is_repeatable(node):
            placements[node] = Placement.RECOMPUTE
    return replace(apply_placements(segment, placements), chunk_bytes=changes.chunk_bytes)


def is_repeatable(node: Node) -> bool:
    """Whether backward may compute a value again. Other data ranks would not join an exchange with experts,
    and a sort in which one rounding changed one choice would pair every later row with another's gradient.
    """
    return packet(node) not in EXPERT_COLLECTIVES and not (
        is_item(node) and packet(node.args[0]) is ops.route
    )


def keys(segment: Segment) -> dict[Node, Key]:
    """Of the inputs, and of the values that forward computes."""
    found = {node: ("input", index, 0) for index, node in enumerate(segment.inputs)}
    numbers: dict[Any, Iterator[int]] = defaultdict(itertools.count)
    for node in _forward_calls(segment):
        if is_item(node):
            found[node] = (*found[node.all_input_nodes[0]][:2], cast(int, node.args[1]) + 1)
        else:
            found[node] = str(packet(node)), next(numbers[packet(node)]), 0
    return found


def _forward_calls(segment: Segment) -> list[Node]:
    """The calls that the outputs need, and all results of those calls, in order."""
    needed = ancestors([*segment.outputs, *filter(is_check, segment.graph.nodes)])
    calls = (node for node in segment.graph.nodes if node.op == "call_function")
    return [node for node in calls if node in needed or (is_item(node) and node.args[0] in needed)]


def by_policy(segment: Segment, policy: Policy) -> dict[Node, Placement]:
    placements: dict[Node, Placement] = {}
    from_weights = set(segment.weights)
    for node in _forward_calls(segment):
        op = packet(node.args[0] if is_item(node) else node)
        # Keeping a view, or anything made of weights alone, would pin or copy a gathered buffer.
        if all(x in from_weights for x in node.all_input_nodes) and not is_random(node):
            from_weights.add(node)
        again = (
            node in from_weights
            or is_view(node)
            or op in GATHERS  # Keeping only its part is what makes a layer's memory fall by tp and cp.
            # An fp8 scale is one number, and takes a pass over its tensor.
            or (policy is Policy.FULL and op not in (ops.linear_cross_entropy, *SCALES))
            or (policy is Policy.CHEAP and op in _NEARLY_FREE and not (is_item(node) and node.args[1] != 0))
            or (policy is Policy.CHEAP and op in _NEARLY_FREE_CASTS)
            or (op is ops.to_fp8 and is_item(node) and _is_cast_again(node, policy, placements))
        )
        placements[node] = Placement.RECOMPUTE if again and is_repeatable(node) else Placement.KEEP
    # Several results are kept one by one. Their operator runs again only for one that is not.
    for node in placements:
        if any(is_item(user) for user in node.users):
            placements[node] = Placement.RECOMPUTE
    return placements


def _is_cast_again(result: Node, policy: Policy, placements: dict[Node, Placement]) -> bool:
    """A value in fp8 is kept where that takes the place of keeping it in bf16."""
    source = result.all_input_nodes[0].all_input_nodes[0]
    while is_view(source):
        source = source.all_input_nodes[0]
    if packet(source) in GATHERS:
        return True
    is_there = is_item(source) and packet(source.args[0]) in ATTENDING
    return policy is Policy.CHEAP and (is_there or placements.get(source) is Placement.RECOMPUTE)


def apply_placements(segment: Segment, placements: dict[Node, Placement]) -> Segment:
    """Orders both passes. A value is recomputed just before backward first reads it."""

    def is_given(node: Node) -> bool:
        return node.op == "placeholder" or placements.get(node) in (Placement.KEEP, Placement.OFFLOAD)

    computed = {x for x in ancestors(segment.gradients, stop=is_given) if not is_given(x)}
    byproducts = {maker: x for x in sorted(computed) if (maker := _maker(segment, x, computed))}
    makers = {x: maker for maker, x in byproducts.items()}
    needed = ancestors(segment.gradients, stop=lambda x: is_given(x) or x in makers) - set(makers)
    done: dict[Node, None] = {}

    def run(node: Node) -> None:
        for x in node.all_input_nodes:
            if x in makers:
                run(makers[x])
        missing = ancestors([node], stop=lambda x: is_given(x) or x in done or x in makers) - set(makers)
        missing |= {user for x in missing if not is_given(x) for user in x.users if is_item(user)} & needed
        done.update(dict.fromkeys(sorted(x for x in missing if not is_given(x) and x not in done)))

    for node in segment.graph.nodes:
        if node in needed and not is_given(node) and (node not in placements or node in segment.gradients):
            run(node)
    saved = [x for x in segment.graph.nodes if x in needed and is_given(x)]
    saved = [x for x in saved if "span" not in x.meta and x not in segment.cotangents]
    kept = ancestors([*segment.outputs, *saved, *filter(is_check, placements)])
    forward = tuple(node for node in placements if node in kept and node.op != "placeholder")
    return replace(
        segment,
        placements=placements,
        forward=forward,
        backward=tuple(done),
        saved=tuple(saved),
        byproducts=byproducts,
    )


def _maker(segment: Segment, value: Node, computed: set[Node]) -> Node | None:
    """The derivative of a value's operator, if it can recompute the value while it reads the same inputs.

    It then runs before the value's readers. So those must be weight gradients, on which nothing depends.
    """
    is_cast = is_item(value) and value.args[1] == 1 and packet(value.args[0]) is ops.gated_to_fp8
    call = value.all_input_nodes[0] if is_cast or (is_item(value) and value.args[1] == 0) else value
    readers = [user for user in value.users if user in computed]
    if not (is_cast or packet(call) in GIVES_OUTPUT) or value in segment.gradients:
        return None
    if not all(x in segment.weight_grads.values() and computed.isdisjoint(x.users) for x in readers):
        return None
    if any(map(is_item, readers)):
        return None
    if is_cast:
        makers = (x for x in call.all_input_nodes[1].users if packet(x) is ops.gated_backward_to_fp8)
        return next((x for x in makers if x in computed and computed & call.users.keys() == {value}), None)
    own = arguments(call)
    for node in call.all_input_nodes[0].users:
        if node in computed and packet(node) is GIVES_OUTPUT[packet(call)]:
            # Only the statistics tell apart two norms that differ in nothing but eps.
            given = arguments(node)
            same_rows = "rstd" not in given or given["rstd"].args[0] is call
            if same_rows and all(given[name] == own[name] for name in given.keys() & own.keys()):
                return node
    return None
