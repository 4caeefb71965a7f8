"""Numbers that are equal on the ranks of a tensor-parallel group exactly when they can share a call."""

import zlib

import torch
from torch.fx import Node

from parcomp.ir.exchanges import communicates, is_collective
from parcomp.ir.graph import leaves, packet, shape, val
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Program, Segment, Source, Trace, parameter_name
from parcomp.ir.sizes import Size, Symbols
from parcomp.runtime.draws import mix


def of_trace(trace: Trace) -> int:
    """All that a trace took as fixed: the model's mode, its settings and constants, and plain arguments.

    Order counts only for what is random or depends on a weight. Models make masks and positions in the order
    of a set, which differs between processes.
    """
    digests: dict[Node, int] = {}
    ordered: dict[Node, int] = {}
    for node in trace.graph.nodes:
        # Text may be a name that this process made up.
        given = (x for x in leaves((node.args, node.kwargs)) if not isinstance(x, str))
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


def of_exchanges(program: Program) -> int:
    """The tensor-parallel collectives in order. Each rank derives them from a graph with its own sizes."""

    def describe(segment: Segment) -> list[str]:
        # A recomputed collective has its number in forward, which tells it from others of its shape.
        numbers = {node: index for index, node in enumerate(filter(communicates, segment.forward))}
        lines = []
        for node in filter(communicates, (*segment.forward, *segment.backward)):
            whole = node if packet(node) is ops.all_gather else node.all_input_nodes[0]
            sizes = [_spelled(n, program.symbols) for n in shape(whole)]
            place = node.args[2:] if is_collective(node) else ()
            lines.append(f"{numbers.get(node)} {packet(node)} {val(whole).dtype} {sizes} {place}")
        return lines

    described = {segment: describe(segment) for segment in program.segments}
    return mix(*(line for step in program.steps for line in described[step.segment]))


def _spelled(value: object, symbols: Symbols) -> str:
    return symbols.source(value) if isinstance(value, Size) else repr(value)
