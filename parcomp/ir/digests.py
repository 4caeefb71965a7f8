"""Numbers that are equal on ranks exactly when they can share a call, or each other's experts."""

import functools
import zlib

import torch
from torch.fx import Node

from parcomp.ir.exchanges import communicates, group_of, is_collective
from parcomp.ir.graph import is_check, is_foreign, leaves, packet, shape, val
from parcomp.ir.launch import launches
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Program, Segment, Source, Step, Trace, parameter_name, span
from parcomp.ir.schedule import Action, Schedule
from parcomp.ir.sizes import Size, Symbols
from parcomp.ir.statements import calls_in
from parcomp.runtime.draws import mix


def of_trace(trace: Trace) -> int:
    """All that a trace took as fixed: the model's mode, its settings and constants, and plain arguments.

    Order counts only for what is random or depends on a weight. Models make masks and positions in the order
    of a set, which differs between processes.
    """
    digests: dict[Node, int] = {}
    ordered: dict[Node, int] = {}
    for node in trace.graph.nodes:
        # A message, or text for another library, may hold a name that this process made up.
        has_names = is_check(node) or is_foreign(node)
        given = (x for x in leaves((node.args, node.kwargs)) if not (has_names and isinstance(x, str)))
        spelled = [digests[x] if isinstance(x, Node) else _spelled(x, trace.symbols) for x in given]
        what = (
            _identity(node.meta["source"]) if "source" in node.meta else getattr(packet(node), "__name__", "")
        )
        digests[node] = mix(what, node.meta.get("needs_grad"), *spelled)
        follows = any(x in ordered or parameter_name(x) for x in node.all_input_nodes)
        if follows or is_random(node) or node.meta.get("needs_grad") or node.op == "output":
            ordered[node] = digests[node]
    return mix(*(digest for node, digest in ordered.items() if node.op != "placeholder"))


def _identity(source: Source) -> str | int:
    if source.constant is None:
        return f"{source.name} {source.index}"
    flat = source.constant.flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().tobytes())


def of_exchanges(program: Program, group: str) -> int:
    """The "tp" or "cp" collectives in order. Each rank derives them from a graph with its own sizes."""
    lines = {
        segment: [
            described(node, segment, program.symbols)
            for node in (*segment.forward, *segment.backward)
            if communicates(node) and group_of(node) == group
        ]
        for segment in program.segments
    }
    return mix(*(line for step in program.steps for line in lines[step.segment]))


def of_experts(schedule: Schedule) -> int:
    """The "ep" collectives in order, between those of the weights. A call's sizes play no part."""
    calls_of = functools.cache(lambda segment, phase: launches(segment, calls_in(segment, phase)))
    lines = []
    for task in schedule.tasks:
        if task.action in (Action.GATHER, Action.REDUCE):
            lines.append(str(task))
        elif task.action is Action.EXCHANGE:
            step = schedule.program.steps[task.subject]
            node = calls_of(step.segment, task.phase)[task.calls.start].node
            lines += [with_experts(node, step)] if group_of(node) == "ep" else []
    return mix(*lines)


def with_experts(collective: Node, step: Step) -> str:
    """As `described`, for an "ep" collective: what it carries, and for which experts."""
    nodes = step.segment.graph.nodes
    number = [node for node in nodes if group_of(node) == "ep"].index(collective)
    weights = (node.all_input_nodes[1] for node in nodes if packet(node) is ops.grouped_linear)
    experts = [(step.units[span(x).unit], *span(x).names) for x in weights if "span" in x.meta]
    gates = [node.args[2] for node in nodes if packet(node) is ops.gated_rows]
    return f"{number} {packet(collective)} {val(collective).dtype} {val(collective).ndim} {experts} {gates}"


def described(collective: Node, segment: Segment, symbols: Symbols) -> str:
    """Text that is equal on the ranks which must meet in a collective."""
    group = group_of(collective)
    # A recomputed collective has its number in forward, which tells it from others of its shape.
    alike = [node for node in segment.forward if communicates(node) and group_of(node) == group]
    number = alike.index(collective) if collective in alike else None
    whole = collective if packet(collective) is ops.all_gather else collective.all_input_nodes[0]
    sizes = [_spelled(n, symbols) for n in shape(whole)]
    place = collective.args[2:] if is_collective(collective) and group == "tp" else ()
    return f"{number} {packet(collective)} {val(whole).dtype} {sizes} {place}"


def _spelled(value: object, symbols: Symbols) -> str:
    return symbols.source(value) if isinstance(value, Size) else repr(value)
