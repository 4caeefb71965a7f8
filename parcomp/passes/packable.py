"""Proves which of a graph's calls treat each token by itself, so that they can run on any choice of tokens.

The evidence is the table of sharding rules: what ranks may split without communicating, one rank may skip.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import (
    is_item,
    operands,
    outputs,
    packet,
    val,
)
from parcomp.ir.operators import is_random, ops
from parcomp.passes.partition.factors import FactorRule
from parcomp.passes.partition.rules import rules_for
from parcomp.passes.rowwise import RESHAPES, SCATTERS, dims, may_skip_rows, signature


class Axes(NamedTuple):
    """Where a tensor has its tokens. With no `batch`, all rows share it, unless `seq` is both, flattened."""

    batch: int | None
    seq: int
    is_flat: bool = False


@dataclass(frozen=True)
class Grid:
    """The batch and the length of a call's tokens. A batch that does not vary is 1."""

    batch: sympy.Symbol | int
    seq: sympy.Symbol

    @classmethod
    def of(cls, attention: Node) -> "Grid | None":
        batch, seq = dims(val(attention.args[0]))[:2]
        varies = isinstance(seq, sympy.Symbol) and (batch == 1 or isinstance(batch, sympy.Symbol))
        return cls(batch, seq) if varies and batch != seq else None

    def axes(self, tensor: torch.Tensor) -> Axes | None:
        """None for a tensor in which anything else varies, or nothing does."""
        varying = [(n, dim) for dim, n in enumerate(dims(tensor)) if not isinstance(n, int)]
        found = dict(varying)
        if len(found) < len(varying):
            return None
        if found.keys() == {self.batch * self.seq}:
            return Axes(None, varying[0][1], is_flat=True)
        if found.keys() in ({self.seq}, {self.batch, self.seq}):
            return Axes(found.get(self.batch), found[self.seq])
        return None


def packable(graph: Graph, loss: Node, grid: Grid) -> set[Node]:
    """The calls that act token by token, or are attention, and that only the loss and other such calls read.

    Whatever else reads a value may need all of its tokens, and so it and all that it depends on stay whole.
    """
    found: set[Node] = set()
    known: dict[object, bool] = {}

    def is_read_inside(node: Node) -> bool:
        return bool(node.users) and all(user in found or user is loss for user in node.users)

    def acts_by_token(node: Node) -> bool:
        """Equal layers make equal calls, which are proved once."""
        if (key := signature(node)) not in known:
            known[key] = _acts_by_token(node, grid)
        return known[key]

    if not _is_listed_in_order(loss.args[0], grid):
        return found
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node is loss or not is_read_inside(node):
            continue
        if is_item(node) or (_keeps_order(node, grid) if packet(node) in RESHAPES else acts_by_token(node)):
            found.add(node)
    return {node for node in found if not is_item(node) or node.args[0] in found}


def _is_listed_in_order(x: Any, grid: Grid) -> bool:
    """Whether the rows of the head's input are the tokens, one row of the batch after another."""
    return _around(val(x), grid) == (1, 1, dims(val(x))[-1], True)


def _around(tensor: torch.Tensor, grid: Grid) -> tuple[int, int, int, bool | None] | None:
    """The elements before, between and after the tokens' dimensions, and whether the batch comes first."""
    if (axes := grid.axes(tensor)) is None:
        return None
    sizes, both = dims(tensor), (axes.seq, axes.seq if axes.batch is None else axes.batch)
    first, last = min(both), max(both)
    order = axes.is_flat or None if axes.batch is None else axes.batch < axes.seq
    return math.prod(sizes[:first]), math.prod(sizes[first + 1 : last]), math.prod(sizes[last + 1 :]), order


def _keeps_order(node: Node, grid: Grid) -> bool:
    after = _around(val(node), grid)
    return after is not None and after == _around(val(node.args[0]), grid)


def _acts_by_token(node: Node, grid: Grid) -> bool:
    if packet(node) is ops.attention:
        # Its other results are no concern of the model's.
        return Grid.of(node) == grid and list(outputs(node).values()) == [0]
    if not may_skip_rows(node):
        return False
    rules = (rule for rule in rules_for(node) if isinstance(rule, FactorRule))
    return any(terms is not None and _fits(node, terms, grid) for terms in (r.terms(node) for r in rules))


def _fits(node: Node, terms: Sequence[Sequence[Hashable]], grid: Grid) -> bool:
    """Whether the results' tokens have factors, which each operand has at its own tokens or not at all."""
    given = len(operands(node))
    held = [_factors(x, term, grid) for x, term in zip((*operands(node), *outputs(node)), terms, strict=True)]
    result = held[-1]
    if not result or None in result.values() or any(other != result for other in held[given:]):
        return False
    if len(set(result.values())) < len(result):
        return False
    # Rows of the batch that share one draw must go on sharing it.
    if is_random(node) and result.keys() == {"seq"}:
        return False
    for found, term in zip(held[:given], terms, strict=False):
        if found is None or not found.items() <= result.items():
            return False
        if set(term) & set(result.values()) != set(found.values()):
            return False
        if packet(node) in SCATTERS and found != result:
            return False
    return True


def _factors(node: Node, term: Sequence[Hashable], grid: Grid) -> dict[str, Hashable] | None:
    """The factors of a tensor's tokens: none for one of a fixed size, and None for one that is neither."""
    if (axes := grid.axes(val(node))) is None:
        return {} if all(isinstance(n, int) for n in dims(val(node))) else None
    found = {"tokens" if axes.is_flat else "seq": term[axes.seq]}
    return found if axes.batch is None else found | {"batch": term[axes.batch]}
