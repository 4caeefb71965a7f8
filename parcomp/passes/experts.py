"""Rewrites each mixture of experts for the experts that this rank holds."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from parcomp.errors import PlanError
from parcomp.ir.exchanges import ops
from parcomp.ir.graph import (
    aten,
    call,
    cast,
    item,
    packet,
    results,
    schema,
    shape,
    val,
)
from parcomp.ir.program import Program, Segment, Trace, parameter_name, span
from parcomp.passes.mixtures import grouped_product, mixture_at
from parcomp.passes.partition.report import listed
from parcomp.passes.patterns import rewrite
from parcomp.plan.resolution import divisors
from parcomp.runtime.cuts import Split
from parcomp.runtime.storage import Storage
from parcomp.torch_private import enable_python_dispatcher


def expert_parameters(trace: Trace) -> dict[str, int]:
    """The parameters that ranks can deal out, and how many experts each has. Only mixtures read them."""
    found: dict[str, int] = {}
    mixtures = [x for x in map(mixture_at, trace.graph.nodes) if x]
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
    nodes = (node for segment in program.segments for node in segment.graph.nodes)
    return program.storage.ep > 1 or any(map(grouped_product, nodes))


def fuse_experts(program: Program) -> Program:
    """Mixtures whose weights are dealt out get their exchanges. The others only get the faster kernels."""
    has_tp = program.storage.tp > 1
    advice = "An exchange of tp's may lie between those: use tp=1 or ep=1." if has_tp else "Use ep=1."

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
                    + advice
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


def _rewritten(graph: Graph, node: Node) -> Node | None:
    if not (mixture := mixture_at(node)):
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
