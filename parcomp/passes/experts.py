"""Finds mixtures of experts by their structure, and rewrites them for the experts that this rank holds.

A mixture sorts its tokens' slots by expert, applies a grouped GEMM, a gate and another grouped GEMM, undoes
the sort, and sums each token's slots by the router's weights.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from parcomp.errors import PlanError
from parcomp.ir.exchanges import ops
from parcomp.ir.graph import (
    alike,
    arguments,
    aten,
    call,
    cast,
    is_item,
    item,
    packet,
    results,
    schema,
    shape,
    val,
)
from parcomp.ir.program import Program, Segment, Trace, parameter_name, span
from parcomp.ir.sizes import same
from parcomp.passes.chains import ACTIVATION_NAMES
from parcomp.passes.packed import whole_of
from parcomp.passes.partition.report import listed
from parcomp.passes.patterns import Either, Found, matches, rewrite, suits_kernel, uncast
from parcomp.plan.resolution import divisors
from parcomp.runtime.cuts import Split
from parcomp.runtime.storage import Storage
from parcomp.torch_private import enable_python_dispatcher

_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_SORT = (aten.sort, "slots")
_KEYS = (operator.getitem, _SORT, 0)
_ROWS = (aten.index, "x", [(aten.floor_divide, "order", "each")])
# The router's weights come after the sort is undone, or before.
_UNSORTED = (aten.reshape, (aten.index_copy, "blank", 0, "order", "result"), "by token")
_WEIGHTED_LATE = (aten.mul, _UNSORTED, (aten.unsqueeze, "weights", Either(-1, 2)))
_SCALES = (aten.unsqueeze, (aten.index, (aten.reshape, "weights", ["all"]), ["order"]), Either(-1, 1))
_WEIGHTED_EARLY = (
    aten.reshape,
    (aten.index_copy, "blank", 0, "order", (aten.mul, "result", _SCALES)),
    "by token",
)
_SUM = (aten.sum, Either(_WEIGHTED_LATE, _WEIGHTED_EARLY), [Either(1, -2)])
_MASKED = (aten.masked_fill, "rows", (aten.unsqueeze, (aten.ge, _KEYS, "limit"), Either(-1, 1)), 0.0)
# These hand a router's choices on as they are.
_MOVING = (aten.reshape, ops.all_gather, ops.own_part, ops.gather_tokens, ops.own_tokens)
_GATE = Either(
    (ops.gated_pair, "gate", "up", "activation"),
    (aten.mul, Either((aten.silu, "gate"), (aten.gelu, "gate", "approximate")), "up"),
)


class _Product(NamedTuple):
    x: Node
    weight: Node
    ends: Node
    transposed: bool


class _Mixture(NamedTuple):
    x: Node
    choices: Node  # [tokens, experts of each]
    weights: Node  # the router's, for those choices
    gate_up: _Product
    activation: str
    down: _Product

    @property
    def matrices(self) -> tuple[Node, Node]:
        return self.gate_up.weight, self.down.weight


def expert_parameters(trace: Trace) -> dict[str, int]:
    """The parameters that ranks can deal out, and how many experts each has. Only mixtures read them."""
    found: dict[str, int] = {}
    mixtures = [x for x in map(_mixture, trace.graph.nodes) if x]
    products = [product for mixture in mixtures for product in (mixture.gate_up, mixture.down)]
    for mixture in mixtures:
        names = [name for weight in mixture.matrices if (name := parameter_name(weight))]
        uses = ((len(x.users), sum(p.weight is x for p in products)) for x in mixture.matrices)
        if len(names) == 2 and all(readers <= known for readers, known in uses):
            found |= dict.fromkeys(names, shape(mixture.down.weight)[0])
    return found


def ep_degrees(trace: Trace) -> tuple[int, ...]:
    """Those that give every rank as many experts of each mixture."""
    return divisors(math.gcd(*expert_parameters(trace).values()) or 1)


def dealt_experts(trace: Trace | None, ep: int, splits: Mapping[str, Split]) -> Collection[str]:
    """The parameters that `ep` deals out, or else the reason why it cannot."""
    if ep == 1:
        return ()
    if trace is None or not (found := expert_parameters(trace)):
        raise PlanError(
            f"ep={ep} finds no experts in this model. It needs tokens that are sorted by expert for two "
            "grouped GEMMs around a SiLU or GELU gate, with no bias and no adapter on their weights. In "
            "transformers that is experts_implementation='grouped_mm'. Otherwise use ep=1."
        )
    for name, count in found.items():
        if count % ep:
            works = ", ".join(map(str, ep_degrees(trace)))
            raise PlanError(f"ep={ep} does not divide the {count} experts in {name}. Use one of {works}.")
        if name in splits and splits[name].dim == 0:
            raise PlanError(f"tp and ep would both deal out the experts in {name}. Use tp=1 or ep=1.")
    return found


def has_experts(program: Program) -> bool:
    """Whether it has a grouped GEMM, or might read experts that are dealt out."""
    return program.storage.ep > 1 or any(_product(x) for s in program.segments for x in s.graph.nodes)


def fuse_experts(program: Program) -> Program:
    """Mixtures whose weights are dealt out get their exchanges. The others only get the faster kernels."""

    tp = program.storage.tp

    def fuse(segment: Segment) -> Segment:
        dealt = [x for x in segment.weights if span(x).shape[:1] != tuple(val(x).shape[:1])]
        for weight in dealt:
            with enable_python_dispatcher():
                weight.meta["val"] = val(weight).new_empty(span(weight).shape)
        rewrite(segment.graph, _rewritten)
        for weight in dealt:
            if any(packet(user) is not ops.grouped_linear for user in weight.users):
                raise PlanError(
                    f"ep deals out the experts in {span(weight).names[0]}, and this call reads them in "
                    "another way than by a sort, two grouped GEMMs around a gate, and a weighted sum. "
                    + (
                        "An exchange of tp's may lie between those: use tp=1 or ep=1."
                        if tp > 1
                        else "Use ep=1."
                    )
                )
        return replace(segment, outputs=tuple(results(segment.graph)))

    before, program = _operators(program), program.map_segments(fuse)
    gone = before - _operators(program)  # Partitioning's account names those that it had no rule for.
    report = tuple(line for line in program.report if line.partition(" ")[0] not in gone)
    return replace(program, report=report, experts=_account(program.storage))


def _operators(program: Program) -> set[str]:
    return {str(packet(node)) for segment in program.segments for node in segment.graph.nodes if schema(node)}


def _account(storage: Storage) -> tuple[str, ...]:
    slots = [slot for _, _, slot in storage.slots()]
    counts: dict[str, list[str]] = defaultdict(list)
    for slot in (slot for slot in slots if slot.ep > 1):
        counts[f"{slot.shape[0]} of {slot.whole_shape[0]}"].append(slot.name)
    whole = [slot.name for slot in slots if slot.ep == 1 and len(slot.shape) == 3]
    lines = [f"Each of {storage.ep} ranks has {count} experts: {listed(x)}" for count, x in counts.items()]
    return *lines, *[f"Not dealt out: {listed(whole)}"] * bool(counts and whole)


def _first(pattern: Any, value: Any, found: Found | None = None) -> Found | None:
    return next(matches(pattern, value, found), None)


def _product(node: Node) -> _Product | None:
    if not isinstance(node, Node) or schema(node) is None or schema(node).name not in _GROUPED:
        return None
    x, matrices, ends, *rest = arguments(node).values()
    if ends is None or any(extra is not None for extra in rest) or not suits_kernel(x, matrices):
        return None
    if [val(x).ndim, val(matrices).ndim] != [2, 3] or val(x).dtype != val(matrices).dtype:
        return None
    turned = packet(matrices) is aten.transpose and {dim % 3 for dim in matrices.args[1:]} == {1, 2}
    return _Product(x, matrices.args[0] if turned else matrices, ends, not turned)


def _mixture(node: Node) -> _Mixture | None:
    """The one whose weighted sum this is."""
    found = _first(_SUM, node)
    if not found or not (sort := _first((operator.getitem, _SORT, 1), found["order"])):
        return None
    slots = sort["slots"]
    if not (down := _product(_unmasked(found["result"], slots))) or not (
        gate := _first(_GATE, uncast(down.x))
    ):
        return None
    whole = whole_of([gate["gate"], gate["up"]])
    if not whole or not alike(gate["gate"], gate["up"]) or not (gate_up := _product(_unmasked(whole, slots))):
        return None
    rows = _first(_ROWS, _unmasked(uncast(gate_up.x), slots), {"order": found["order"]})
    if not rows or gate_up.ends is not down.ends or not _counts(down.ends, slots):
        return None
    if packet(slots) is not aten.reshape or val(slots).ndim != 1 or val(slots.args[0]).ndim != 2:
        return None
    x, choices, weights = rows["x"], slots.args[0], found["weights"]
    tokens, each = val(choices).shape
    fits = (
        isinstance(rows["each"], int)
        and rows["each"] == shape(choices)[1]
        and val(choices).dtype in (torch.int32, torch.int64)
        and suits_kernel(x, weights)
        and shape(gate_up.weight)[0] == shape(down.weight)[0]
        and same(val(x).shape[:1], [tokens])
        and same(val(weights).shape, [tokens, each])
        and same(val(node).shape, [tokens, val(found["result"]).shape[1]])
        and same(val(found["blank"]).shape[:1], val(slots).shape)
        and found["by token"][1:-1] == [rows["each"]]
    )
    activation = gate.get("activation") or ACTIVATION_NAMES[gate.get("approximate")]
    return _Mixture(x, choices, weights, gate_up, activation, down) if fits else None


def _unmasked(rows: Node, slots: Node) -> Node:
    """Without a mask for slots that chose no expert, where the router can be seen to make no such choice."""
    if not (masked := _first(_MASKED, rows, {"slots": slots})) or not isinstance(masked["limit"], int):
        return rows
    while packet(slots) in _MOVING and arguments(slots).get("fill") is None:
        slots = slots.all_input_nodes[0]
    if not is_item(slots) or slots.args[1] != 1 or packet(best := slots.all_input_nodes[0]) is not aten.topk:
        return rows
    options = shape(best.args[0])[arguments(best)["dim"]]
    return masked["rows"] if isinstance(options, int) and options <= masked["limit"] else rows


def _counts(ends: Node, slots: Node) -> bool:
    """Whether `ends` are the running totals of how many slots chose each expert."""
    experts = shape(ends)[0]
    if packet(ends) is not aten.cumsum or not isinstance(experts, int) or experts < 2:
        return False
    if not (counted := _first((aten.histc, "keys", experts, 0, experts - 1), ends.args[0])):
        return False
    keys = counted["keys"]
    keys = keys.args[0] if packet(keys) is aten._to_copy and val(keys).itemsize >= 4 else keys
    return keys is slots or _first(_KEYS, keys, {"slots": slots}) is not None


def _rewritten(graph: Graph, node: Node) -> Node | None:
    if not (mixture := _mixture(node)):
        return None

    def run(op: Any, *args: Any) -> Node:
        return call(graph, op.default, *args)

    def three(op: Any, *args: Any) -> list[Node]:
        found = run(op, *args)
        return [item(graph, found, index) for index in range(3)]

    gate_up, down, experts = mixture.gate_up, mixture.down, shape(mixture.down.ends)[0]
    ranks = experts // shape(down.weight)[0]
    order, places, ends = three(ops.route, mixture.choices, experts)
    rows = run(ops.permute, cast(graph, mixture.x, val(gate_up.x).dtype), order, places)
    scales = run(ops.reorder, run(aten.reshape, mixture.weights, shape(order)), order, places)
    arrival: list[Node] = []
    if ranks > 1:
        traffic = run(ops.count_rows, ends, ranks)
        # Backward then sends the rows first, so that a weight's gradient is computed while they travel.
        scales, rows = (run(ops.dispatch, x, traffic) for x in (scales, rows))
        *arrival, ends = three(ops.regroup, traffic, order)
        # Rows arrive rank by rank, which for a single expert is already their order.
        arrival = arrival if experts > ranks else []
    if arrival:
        scales, rows = (run(ops.reorder, x, *arrival) for x in (scales, rows))
    rows = run(ops.grouped_linear, rows, gate_up.weight, ends, gate_up.transposed)
    rows = cast(graph, run(ops.gated_rows, rows, scales, mixture.activation), val(down.x).dtype)
    rows = run(ops.grouped_linear, rows, down.weight, ends, down.transposed)
    if arrival:
        rows = run(ops.reorder, rows, *reversed(arrival))
    return run(ops.unpermute, run(ops.combine, rows, traffic) if ranks > 1 else rows, order, places)
