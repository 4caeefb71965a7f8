"""Proves which calls treat each row of the batch by itself, so that they can run on a few rows at a time.

The evidence is the table of sharding rules: what ranks may split without communicating, microbatches may.
"""

import enum
import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import (
    arguments,
    aten,
    is_check,
    is_foreign,
    is_item,
    operands,
    outputs,
    packet,
    schema,
    sizes_in,
    val,
)
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Kind, Source, parameter_name
from parcomp.ir.sizes import Dimension
from parcomp.passes.context.choose import ways_of
from parcomp.passes.context.experts import through_experts
from parcomp.passes.context.tokens import Tokens, Way
from parcomp.passes.loss import SUM
from parcomp.passes.partition.factors import FactorRule
from parcomp.passes.partition.rules import TYPE_ONLY, rules_for
from parcomp.passes.rowwise import RESHAPES, SCATTERS, dims, signature

ELEMENTWISE_LOSSES = (aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss)
# Every element of these is made alike.
_FILLS = (aten.zeros, aten.ones, aten.full, aten.empty, aten.rand, aten.randn, *TYPE_ONLY)


class Rows(NamedTuple):
    """A microbatch has its rows' part. The dimension is [outer, batch, anything], flattened."""

    dim: int
    outer: Any = 1


class Is(enum.Enum):
    SAME = "equal in every microbatch"
    ADDEND = "each microbatch has an addend"
    SORTED = "rows in an order that only the microbatch knows"
    JOINED = "needs all microbatches"


Held = Rows | Is


class Proof:
    """How microbatches hold each value. What follows from the call's inputs alone is `given`. Of that, what
    mixes rows or serves several layers is `early`: every rank computes it for the whole batch, and the
    microbatches take their parts. So no stage has to send a mask or a table of positions.
    """

    def __init__(self, graph: Graph, batch: Dimension) -> None:
        self._batch = batch.value.node.expr
        self.held: dict[Node, Held] = {}
        self.given, self.early = given_and_lasting(graph)
        tokens = Tokens(batch.value, 1)
        self._experts: dict[Node, tuple[Way, Node]] = {}
        for sort in (node for node in graph.nodes if packet(node) is aten.sort):
            found = through_experts(sort, tokens, lambda node: list(ways_of(node, tokens)))
            self._experts |= {node: (way, sort) for node, way in found.items()}
        self._known: dict[object, list[Held] | None] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                self._source(node)
            elif node.op == "call_function" and not is_item(node):
                self._call(node)

    def _source(self, node: Node) -> None:
        self.held[node] = self._by_shape(node) if node.meta["source"].kind is Kind.INPUT else Is.SAME

    def _call(self, node: Node) -> None:
        made, read = list(outputs(node)), [self.held[x] for x in operands(node)]
        is_given = node in self.given
        if node in self._experts and not is_given:
            found = self._sorting(node)
        else:
            # Equal layers make equal calls, which are proved once.
            if (key := (signature(node), has_own_backward(node), *read)) not in self._known:
                self._known[key] = self._results(node, read)
            found = self._known[key]
        if is_given and (found is None or Is.ADDEND in found or is_check(node) or node in self.early):
            self.early.update((node, *made))
            found = [self._by_shape(x) for x in made]
        self.held[node] = Is.JOINED if found is None else Is.SAME
        self.held.update(zip(made, found or [Is.JOINED] * len(made), strict=True))

    def _by_shape(self, node: Node) -> Held:
        """For a value that exists whole, of which any part can be taken."""
        if not self._mentions(node):
            return Is.SAME
        return Is.JOINED if (dim := self._dim(node)) is None else Rows(dim)

    def _results(self, node: Node, read: list[Held]) -> list[Held] | None:
        made, op = list(outputs(node)), packet(node)
        if schema(node) is None or any(isinstance(x, Is) and x is not Is.SAME for x in read):
            return None
        has_size = any(self._batch in x.expr.free_symbols for x in sizes_in([node]))
        if op in TYPE_ONLY:
            read = []
        rows = [x for x in read if isinstance(x, Rows)]
        if not rows and not has_size:
            # Rows that share one draw must go on sharing it, and each microbatch has only an addend of the
            # gradient of a value that they share.
            is_once = is_random(node) or has_own_backward(node) or any(map(self._mentions, made))
            return None if is_once else [Is.SAME] * len(made)
        if not rows:
            is_filled = op is aten.expand or (op in _FILLS and not self._fills_with_a_size(node))
            return [Rows(dim)] if is_filled and (dim := self._dim(node)) is not None else None
        if op in RESHAPES:
            return self._reshaped(node, rows[0])
        if has_size and op is not aten.expand:
            return None
        if op in (ops.attention, ops.attention_mask):
            return [Rows(0)] if {*read} == {Rows(0)} and list(outputs(node).values()) == [0] else None
        if op is aten.embedding and arguments(node)["scale_grad_by_freq"]:
            return None
        if op in ELEMENTWISE_LOSSES or op is aten.broadcast_tensors:
            is_alike = len({dims(val(x)) for x in (*operands(node), *made)}) == len({*read}) == 1
            return read[:1] * len(made) if is_alike else None
        if op is aten.group_norm or (op is aten.batch_norm and not arguments(node)["training"]):
            return read[:1] if rows == read[:1] and not rows[0].dim else None
        if op is aten.cross_entropy_loss:
            return self._cross_entropy(node, read)
        rules = (rule for rule in rules_for(node) if isinstance(rule, FactorRule))
        return next(filter(None, map(functools.partial(self._by_factors, node, read), rules)), None)

    def _by_factors(self, node: Node, read: list[Held], rule: FactorRule) -> list[Held] | None:
        """The rows' factor is in each operand that has rows, and in no other."""
        if (terms := rule.terms(node)) is None:
            return None
        held = {(term[x.dim], x.outer) for x, term in zip(read, terms, strict=False) if isinstance(x, Rows)}
        factor, outer = held.pop()
        if held or factor is None or factor in rule.together:
            return None
        others = [term for x, term in zip(read, terms, strict=False) if x is Is.SAME]
        if any(factor in term for term in others) or (others and packet(node) in SCATTERS):
            return None
        results = terms[len(read) :]
        if all(
            factor in term and self._dim(x) is not None
            for x, term in zip(outputs(node), results, strict=True)
        ):
            return [Rows(term.index(factor), outer) for term in results]
        is_sum = packet(node) is aten.sum or packet(node) is ops.linear_cross_entropy
        if is_sum and max(outputs(node).values()) < 2 and not any(map(self._mentions, outputs(node))):
            return [Is.ADDEND] * len(results) if all(factor not in term for term in results) else None
        return None

    def _reshaped(self, node: Node, before: Rows) -> list[Held] | None:
        """As many elements lie outside the batch, in memory's order, as before."""
        if (dim := self._dim(node)) is None:
            return None
        shape = dims(val(node))
        outside = math.prod(dims(val(node.args[0]))[: before.dim]) * before.outer
        outer = sympy.sympify(outside) / math.prod(shape[:dim])
        is_whole = _is_product(outer) and _is_product(shape[dim] / self._batch / outer)
        return [Rows(dim, outer)] if is_whole else None

    def _cross_entropy(self, node: Node, read: list[Held]) -> list[Held] | None:
        logits, labels, *weights = read
        if (
            logits != labels
            or not isinstance(logits, Rows)
            or logits.dim
            or any(x is not Is.SAME for x in weights)
        ):
            return None
        if val(node.args[0]).ndim < 2:
            return None
        reduction = arguments(node)["reduction"]
        return [Is.ADDEND] if reduction == SUM else [logits] if reduction == 0 else None

    def _sorting(self, node: Node) -> list[Held] | None:
        """A call between the experts' sort and its undoing. All that comes from outside has the same rows."""
        way, sort = self._experts[node]
        choices = self.held[sort.all_input_nodes[0].all_input_nodes[0]]
        if not isinstance(choices, Rows) or choices.dim:
            return None
        for x, dim in zip(operands(node), way.inputs, strict=True):
            is_inside = self.held[x] is Is.SORTED and self._experts[x.args[0] if is_item(x) else x][1] is sort  # type: ignore[index]
            if not is_inside and self.held[x] != (Is.SAME if dim is None else choices):
                return None
        is_last = packet(node) is aten.reshape and any(x not in self._experts for x in node.users)
        return [choices if is_last and node is not sort.args[0] else Is.SORTED] * len(outputs(node))

    def _fills_with_a_size(self, node: Node) -> bool:
        value = arguments(node).get("fill_value")
        return self._batch in getattr(getattr(value, "expr", None), "free_symbols", ())

    def _mentions(self, node: Node) -> bool:
        tensor = val(node)
        return isinstance(tensor, torch.Tensor) and any(map(self._varies, dims(tensor)))

    def _varies(self, size: Any) -> bool:
        return not isinstance(size, int) and self._batch in size.free_symbols

    def _dim(self, node: Node) -> int | None:
        """The one dimension that follows the batch, if it is a multiple of it."""
        shape = dims(val(node))
        found = [dim for dim, n in enumerate(shape) if self._varies(n)]
        if len(found) != 1 or self._varies(each := sympy.cancel(shape[found[0]] / self._batch)):
            return None
        return found[0] if _is_product(each) else None


def has_own_backward(node: Node) -> bool:
    """Whether a gradient passes through code that may not be linear in it, as one that clips it is not."""
    if not is_foreign(node) or not any(x.meta["needs_grad"] for x in operands(node)):
        return False
    return all(isinstance(rule, FactorRule) and rule.is_users for rule in rules_for(node))


def given_and_lasting(graph: Graph, updated: Collection[Source] = ()) -> tuple[set[Node], set[Node]]:
    """What follows from the call's inputs alone, and the calls of that kind which a weight's first use
    parts from one of their readers.
    """
    given: set[Node] = set()
    read: set[Node] = set()
    weights_before = {}
    for node in graph.nodes:
        weights_before[node] = len(read)
        read.update(filter(parameter_name, node.all_input_nodes))
        if node.op == "placeholder":
            is_given = not (parameter_name(node) or node.meta["needs_grad"] or node.meta["source"] in updated)
        else:
            is_given = node.op != "output" and given.issuperset(node.all_input_nodes) and not is_random(node)
        given.update([node] * is_given)
    lasting: set[Node] = set()
    for node in (x for x in given if x.op != "placeholder" and not is_item(x)):
        readers = (y for x in outputs(node) for y in x.users)
        if any(weights_before[y] != weights_before[node] for y in readers):
            lasting.update((node, *outputs(node)))
    return given, lasting


def _is_product(size: Any) -> bool:
    """Whether it is a whole number for every call."""
    return bool(sympy.denom(sympy.cancel(size)) == 1)
