"""Splits a trace into a body that runs on a few rows at a time, and what runs once before and after it.

Together they compute the very function of the trace. So a mean is divided once, by the whole batch's count.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir import exchanges
from parcomp.ir.graph import (
    ancestors,
    arguments,
    aten,
    call,
    is_check,
    is_item,
    operands,
    packet,
    placeholders,
    results,
    val,
)
from parcomp.ir.operators import is_kernel, is_random, ops
from parcomp.ir.program import Kind, Segment, Source, Trace, parameter_name
from parcomp.ir.sizes import size
from parcomp.ir.stages import ONE_ROW, Microbatches
from parcomp.passes.loss import MEAN, SUM
from parcomp.passes.partition import mark_edges
from parcomp.passes.patterns import rewrite
from parcomp.passes.rowwise import dims
from parcomp.passes.stages.rows import (
    ELEMENTWISE_LOSSES,
    Is,
    Proof,
    Rows,
    given_and_lasting,
    has_own_backward,
)


def split_batch(trace: Trace, tp: int) -> Microbatches:
    """The original stays as it is."""
    sources = tuple(
        x.meta["source"]
        for x in placeholders(trace.graph)
        if not parameter_name(x) and (x.users or x.meta["source"] in trace.updated)
    )
    whole = functools.partial(_as_one, trace, sources, tp)
    main = next((d for d in trace.symbols.dimensions if d.name == "batch"), None)
    if main is None or not main.value.node.expr.is_Symbol:
        tensors = (val(x) for x in placeholders(trace.graph) if x.meta["source"].kind is Kind.INPUT)
        rows = next((dims(x)[0] for x in tensors if x.ndim), 1)
        return whole(ONE_ROW if rows in (0, 1) else "the model fixes the size of its batch")
    if trace.updated:
        return whole(f"the model writes to {trace.updated[0].name}")
    graph = _without_edges(trace.graph)
    symbol = main.value.node.expr
    rewrite(graph, lambda graph, node: _mean_as_sum(graph, node, symbol))
    proof = Proof(graph, main)

    roots = [*filter(None, results(graph)), *filter(is_check, graph.nodes)]
    in_body = [x for x in roots if is_check(x) and x not in proof.given and proof.held[x] is Is.SAME]
    first = [x for x in roots if is_check(x) and x in proof.given]

    def leaves_body(node: Node) -> bool:
        return node not in proof.given and node.op != "placeholder" and proof.held[node] is not Is.JOINED

    last = ancestors((x for x in roots if x not in (*in_body, *first)), stop=leaves_body)
    joined = sorted(filter(leaves_body, last))
    if obstacle := _obstacle(proof, sorted(last), joined):
        return whole(obstacle)
    if _bypasses_body(graph, joined):
        return whole("a result takes a gradient for an input alone")

    body = ancestors([*joined, *in_body], stop=lambda x: x in proof.early)
    early = sorted(body & proof.early)
    batches = _parted(replace(trace, graph=graph), sources, tp, body, early, joined, first)
    given = _placeholders_of(graph, sources)
    nodes = zip((*sources, *batches.early), (*given, *early), strict=True)
    held = {source: proof.held[x] for source, x in nodes}
    return replace(
        batches,
        batch=main,
        after=_function("after", [*joined, *given], last, [*filter(None, results(graph))]),
        cuts={source: x.dim for source, x in held.items() if isinstance(x, Rows)},
        joins=tuple(x.dim if isinstance(x := proof.held[node], Rows) else None for node in joined),
    )


def _as_one(trace: Trace, sources: tuple[Source, ...], tp: int, obstacle: str) -> Microbatches:
    """The body is all of the trace but for masks and the like, which every stage makes for itself."""
    graph = _without_edges(trace.graph)
    _, lasting = given_and_lasting(graph, trace.updated)
    roots = [*filter(None, results(graph)), *filter(is_check, graph.nodes)]
    body = ancestors(roots, stop=lambda x: x in lasting)
    batches = _parted(replace(trace, graph=graph), sources, tp, body, sorted(body & lasting), results(graph))
    return replace(batches, obstacle=obstacle)


def _parted(
    trace: Trace,
    sources: tuple[Source, ...],
    tp: int,
    body: set[Node],
    early: list[Node],
    joined: list[Node],
    checks: Sequence[Node] = (),
) -> Microbatches:
    """The body, from the `early` values to the `joined` ones, and the function that runs before it."""
    named = {x: Source(Kind.INPUT, f"{_stem(x)}_of_batch", -1 - i) for i, x in enumerate(early)}
    body_trace = replace(trace, graph=_body(trace.graph, body, named, joined))
    given = _placeholders_of(trace.graph, sources)
    return Microbatches(
        mark_edges(body_trace) if tp > 1 else body_trace,
        sources,
        before=_function("before", given, ancestors([*early, *checks]), early),
        early=tuple(named.values()),
        is_linear=not any(map(has_own_backward, body)),
    )


def _placeholders_of(graph: Graph, sources: tuple[Source, ...]) -> list[Node]:
    return [x for x in placeholders(graph) if x.meta["source"] in sources]


def _obstacle(proof: Proof, last: list[Node], joined: list[Node]) -> str:
    """What follows the microbatches runs on every rank, under autograd, with no weight."""

    def is_unfit(node: Node) -> bool:
        held = proof.held[node]
        if node in joined:
            return held is not Is.ADDEND and not (isinstance(held, Rows) and held.outer == 1)
        return node not in proof.given and bool(parameter_name(node) or is_kernel(node) or is_random(node))

    unfit = next(filter(is_unfit, last), None)
    if unfit is None:
        return "" if joined else "no result depends on a weight"
    mixing = (x for x in last if proof.held[x] is Is.JOINED and x not in proof.given and not is_item(x))
    mixing = (x for x in mixing if not any(proof.held[y] in (Is.ADDEND, Is.JOINED) for y in operands(x)))
    if (cause := next(mixing, None)) is None:
        return "a result depends on a weight in another way than through the batch's rows"
    where = cause.meta.get("module") or "the model"
    if has_own_backward(cause):
        return f"an operator in {where} has a backward of its own, which may need the whole batch's gradient"
    return f"{packet(cause)} in {where} may mix the batch's rows"


def _bypasses_body(graph: Graph, joined: list[Node]) -> bool:
    """A data rank whose backward began at such a result would leave the others alone in their reductions."""
    carrying = {x for x in joined if x.meta["needs_grad"]}
    return any(
        carrying.isdisjoint(ancestors([x], stop=lambda y: y in carrying or not y.meta["needs_grad"]))
        for x in results(graph)
        if x and x.meta["needs_grad"]
    )


def _without_edges(graph: Graph) -> Graph:
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        is_edge = node.target in (exchanges.enter, exchanges.leave)
        copies[node] = (
            copies[node.all_input_nodes[0]] if is_edge else copy.node_copy(node, copies.__getitem__)
        )
    return copy


def _mean_as_sum(graph: Graph, node: Node, batch: Any) -> Node | None:
    def has_rows(x: Any) -> bool:
        return any(batch in getattr(n, "free_symbols", ()) for n in dims(val(x)))

    op = packet(node)
    is_reduction = op in (aten.mean, aten.sum, aten.cross_entropy_loss, *ELEMENTWISE_LOSSES)
    if not is_reduction or not has_rows(x := node.all_input_nodes[0]) or has_rows(node):
        return None
    given = arguments(node)
    if op is aten.cross_entropy_loss:
        labels = given["target"]
        if given["reduction"] != MEAN or given["weight"] is not None or val(labels).is_floating_point():
            return None
        total = call(graph, node.target, *(given | {"reduction": SUM}).values())
        count = call(graph, aten.sum.default, call(graph, aten.ne.Scalar, labels, given["ignore_index"]))
        return call(graph, aten.div.Tensor, total, count)
    if val(node).dtype not in (torch.float32, torch.bfloat16):
        return None
    if op in ELEMENTWISE_LOSSES:
        x = call(graph, node.target, *(given | {"reduction": 0}).values())
    along = given.get("dim") or list(range(val(x).ndim))
    total = call(graph, aten.sum.dim_IntList, x, along, given.get("keepdim", False), dtype=torch.float32)
    if op is aten.sum or given.get("reduction") == SUM:
        return total
    return call(graph, aten.div.Scalar, total, size(val(x).numel() // val(total).numel()))


def _stem(node: Node) -> str:
    while packet(node) in (aten._to_copy, aten.mul, aten.expand) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return str(getattr(packet(node.args[0] if is_item(node) else node), "__name__", "value"))


def _body(graph: Graph, nodes: set[Node], early: dict[Node, Source], joined: list[Node]) -> Graph:
    body = Graph()
    copies = {x: body.node_copy(x) for x in placeholders(graph)}
    for node, source in early.items():
        copies[node] = body.placeholder(node.name)
        copies[node].meta.update(val=val(node), needs_grad=False, source=source)
    for node in sorted(nodes - {*copies}):
        copies[node] = body.node_copy(node, copies.__getitem__)
        if is_item(node) and packet(node.args[0]) is ops.linear_cross_entropy and node.args[1]:
            # The count. With a gradient, it would be a second sum.
            copies[node] = call(body, aten.detach.default, copies[node])
    output = graph.output_node()
    names = dict(zip(results(graph), output.meta["names"], strict=False))
    returned = body.output([x and copies[x] for x in joined])
    returned.meta["names"] = [x and (names.get(x) or _role(x)) for x in joined]
    return body


def _role(node: Node) -> str:
    if is_item(node) and packet(node.args[0]) is ops.linear_cross_entropy:
        return "labelled" if node.args[1] else "loss_sum"
    return _stem(node)


def _function(name: str, inputs: list[Node], nodes: set[Node], returned: list[Node]) -> Segment:
    graph = Graph()
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for old, new in copies.items():
        new.meta.update(val=val(old), name=old.meta["source"].name if "source" in old.meta else _role(old))
    calls = sorted(nodes - {*inputs})
    for node in calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[x] for x in returned])
    given, made = (tuple(copies[x] for x in found) for found in (inputs, returned))
    return Segment(name, graph, given, made, (None,) * len(made), forward=tuple(copies[x] for x in calls))
