"""Tensor and sequence parallelism: gives each value a layout, and each rank its own program."""

from dataclasses import replace

from parcomp.ir import exchanges
from parcomp.ir.graph import aten, call, operands, outputs, packet, placeholders, results, shape
from parcomp.ir.layout import Rows
from parcomp.ir.operators import ops
from parcomp.ir.program import Kind, Program, Segment, Trace
from parcomp.passes.partition import pins
from parcomp.passes.partition.choose import Choice, choose, tokens_of
from parcomp.passes.partition.localise import localise
from parcomp.passes.partition.propose import Proposals
from parcomp.passes.partition.report import describe
from parcomp.runtime.cuts import Split


def mark_edges(trace: Trace) -> Trace:
    """Puts a call of its own where each value enters or leaves, so that no layer has to keep one whole."""
    graph = trace.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for x in placeholders(graph):
            if x.meta["source"].kind is Kind.INPUT and x.meta["needs_grad"]:
                entered = call(graph, exchanges.enter, x)
                x.replace_all_uses_with(entered, lambda user, entered=entered: user is not entered)  # type: ignore[misc]
    output = graph.output_node()
    with graph.inserting_before(output):
        owned = (
            call(graph, aten.clone.default, x) if x and not x.all_input_nodes else x for x in results(graph)
        )
        output.args = ([x and call(graph, exchanges.leave, x) for x in owned],)
    return trace


def split_weights(program: Program) -> dict[str, Split]:
    """How to split the parameters, from one call's program. Every later call has to make do with that."""
    proposals = Proposals(program, stored=False)
    choice = choose(proposals)
    layouts = choice.layouts
    for node, strategy in choice.strategies.items():
        pins.check_stored(node, strategy, lambda weight: layouts[proposals.junction_of[weight]])
    return {
        name: x for junction, x in layouts.items() for name in junction.parameters if isinstance(x, Split)
    }


def partition(program: Program) -> Program:
    storage = program.storage
    if storage.tp == 1:
        return program
    proposals = Proposals(program, stored=True)
    choice = _choose_for_these_sizes(proposals)
    chosen = {node: (s, proposals.strategies[node][s]) for node, s in choice.strategies.items()}
    arriving = {reader: layout for junction, layout in choice.layouts.items() for reader in junction.readers}
    leaving = {feeder: layout for junction, layout in choice.layouts.items() for feeder in junction.feeders}

    def local(segment: Segment) -> Segment:
        layouts = [leaving[segment, index] for index in range(len(segment.outputs))]
        return localise(segment, chosen, arriving, layouts, storage.tp_rank, storage.tp)

    return replace(program.map_segments(local), report=describe(program, proposals))


def _choose_for_these_sizes(proposals: Proposals) -> Choice:
    """Every rank gets at least two rows, since a size of 0 or 1 means something else to many operators.

    Asking makes the program conditional on the answer. A call with fewer rows gets one that keeps them whole.
    """
    too_few: set[str] = set()
    while True:
        choice = choose(proposals, too_few)
        held = [(x, layout) for junction, layout in choice.layouts.items() for x in junction.readers]
        for node, strategy in choice.strategies.items():
            held += zip((*operands(node), *outputs(node)), strategy.layouts, strict=True)
        counts = {str(n): n for n in (tokens_of(x, layout) for x, layout in held if isinstance(layout, Rows))}
        short = {text for text, count in counts.items() if not count >= 2 * proposals.ranks}
        if not short:
            return choice
        too_few |= short


def attention_heads(trace: Trace) -> int | None:
    """The most heads in any attention that the plan lets be split. More ranks would have nothing to do."""
    dims = {ops.attention: 2, aten.scaled_dot_product_attention: 1}
    found = (node for node in trace.graph.nodes if packet(node) in dims and not pins.forbids(node))
    queries = ((shape(node.args[0]), dims[packet(node)]) for node in found)
    return max((q[dim] for q, dim in queries if len(q) == 4 and isinstance(q[dim], int)), default=None)
