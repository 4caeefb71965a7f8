"""Says which calls run on a share of the tokens. The proof that one may is the table of sharding rules."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, is_item, operands, outputs, packet, val
from parcomp.ir.operators import ops
from parcomp.ir.program import parameter_name
from parcomp.ir.sizes import same
from parcomp.passes.context.experts import through_experts
from parcomp.passes.context.tokens import Dim, Tokens, Way
from parcomp.passes.loss import MEAN, SUM
from parcomp.passes.partition.factors import FactorRule
from parcomp.passes.partition.rules import TYPE_ONLY, rules_for
from parcomp.passes.rowwise import RESHAPES, SCATTERS, dims, may_skip_rows, signature


def choose(graph: Graph, tokens: Tokens) -> dict[Node, Way]:
    """Shares spread forwards from the products and attention, and then back to what only they read.

    A call that is not in the result runs whole on every rank.
    """
    known: dict[object, list[Way]] = {}

    def ways(node: Node) -> list[Way]:
        """Equal layers make equal calls, which are proved once."""
        if (key := signature(node)) not in known:
            known[key] = list(dict.fromkeys(ways_of(node, tokens)))
        return known[key]

    calls = [node for node in graph.nodes if node.op == "call_function" and not is_item(node)]
    chosen: dict[Node, Way] = {}
    for sort in (node for node in calls if packet(node) is aten.sort):
        chosen |= through_experts(sort, tokens, ways)
    held: dict[Node, Dim] = {}
    given: set[Node] = set()  # what depends on the call's tensors or its sizes, and not on weights alone
    for node in graph.nodes:
        if not parameter_name(node) and (not node.all_input_nodes or given & {*node.all_input_nodes}):
            given.add(node)
    for node in calls:
        found = ways(node)
        following = (w for x, i in _split(node, held) for w in found if w.inputs[i] == held[x])
        seeding = (
            w for w in found if w.seeds and all(x in given for x, dim in wishes(node, w) if dim is not None)
        )
        if way := chosen.get(node) or next(following, None) or next(seeding, None):
            chosen[node] = way
            held.update(zip(outputs(node), way.outputs, strict=True))

    wanted: dict[Node, set[Dim]] = defaultdict(set, {x: {None} for x in graph.output_node().all_input_nodes})
    for node in reversed(calls):
        if node not in chosen and outputs(node):
            fitting = (
                w for w in ways(node) if [{x} for x in w.outputs] == [wanted[x] for x in outputs(node)]
            )
            chosen.update((node, way) for way in list(fitting)[:1])
        for x, dim in wishes(node, chosen.get(node)) if packet(node) not in TYPE_ONLY else ():
            wanted[x].add(dim)
    return chosen


def wishes(node: Node, way: Way | None) -> list[tuple[Node, Dim]]:
    """Each operand, and how the call reads it."""
    found = operands(node)
    return list(zip(found, way.inputs if way else [None] * len(found), strict=True))


def _split(node: Node, held: dict[Node, Dim]) -> list[tuple[Node, int]]:
    return [(x, index) for index, x in enumerate(operands(node)) if held.get(x) is not None]


def ways_of(node: Node, tokens: Tokens) -> Iterator[Way]:
    op, given, results = packet(node), operands(node), list(outputs(node))
    if op is ops.attention:
        # Its other results are no concern of the model's.
        if same(val(given[0]).shape[1:2], [tokens.length]) and list(outputs(node).values()) == [0]:
            yield Way((1, 1, 1, *[None] * len(given[3:])), (1,), seeds=True)
    elif op is ops.linear_cross_entropy:
        # Its sums are made whole at once. The labels are cut here, after any shift, and padded as ignored.
        for dim in (dim for dim in tokens.candidates(given[0]) if dim < val(given[0]).ndim - 1):
            yield Way((dim, *[None] * len(given[1:])), (None,) * len(results), seeds=True)
    elif op is aten.cross_entropy_loss:
        if _is_plain_sum(node) and 0 in tokens.candidates(given[0]):
            yield Way((0, None), (None,))
    elif op is aten.scaled_dot_product_attention:
        # With its mask spelled out, any of the queries can attend to all the keys.
        ports = node, given[0], *given[3:]
        rows = [val(x).ndim - 2 if val(x).ndim > 1 and dims(val(x))[-2] != 1 else None for x in ports]
        has_tokens = all(dim in (None, *tokens.candidates(x)) for x, dim in zip(ports, rows, strict=True))
        if has_tokens and None not in rows[:2] and not arguments(node)["is_causal"]:
            yield Way((rows[1], None, None, *rows[2:]), (rows[0],), seeds=True)
    elif op in RESHAPES:
        for before in tokens.candidates(given[0]):
            inner = math.prod(val(given[0]).shape[before + 1 :])
            for after in tokens.candidates(node):
                if same([inner], [math.prod(val(node).shape[after + 1 :])]):
                    yield Way((before,), (after,))
    elif may_skip_rows(node) and all(isinstance(val(x), torch.Tensor) for x in (*given, *results)):
        for rule in (rule for rule in rules_for(node) if isinstance(rule, FactorRule)):
            yield from _by_factors(node, rule, tokens)


def _is_plain_sum(loss: Node) -> bool:
    """Whether a cross-entropy adds a term for each labelled row, and at most divides by their count."""
    given, logits = arguments(loss), val(loss.args[0])
    is_reduced = given["reduction"] in (MEAN, SUM) and given["weight"] is None
    has_classes = val(given["target"]).dtype == torch.int64
    return is_reduced and has_classes and logits.ndim == 2 and logits.dtype == torch.float32


def _by_factors(node: Node, rule: FactorRule, tokens: Tokens) -> Iterator[Way]:
    """A factor that every result has can be split. An operand without it is read whole."""
    terms, count = rule.terms(node), len(operands(node))
    for dim in tokens.candidates(next(iter(outputs(node)))) if terms else ():
        assert terms
        if (factor := terms[count][dim]) is None or factor in rule.together:
            continue
        found = [term.index(factor) if factor in term else None for term in terms]
        inputs, results = tuple(found[:count]), tuple(found[count:])
        # A dimension that the operator makes by itself has its size among the arguments.
        is_read = packet(node) is aten.expand or any(x is not None for x in inputs)
        if is_read and None not in results and not (packet(node) in SCATTERS and None in inputs):
            yield Way(inputs, results, seeds=rule.contracts(node))
