"""Rules written as einsum-like factors, and the one propagator that reads them.

A factor names dimensions that are split alike. If ranks split one, an operand without it is whole, and a
result without it is an addend of the true result, which the rule must allow by calling the factor `summed`.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.fx import Node

from parcomp.errors import PlanError
from parcomp.ir.graph import leaves, operands, outputs, schema, shape, val
from parcomp.ir.layout import PARTIAL, WHOLE, Layout, Rows, overlaps, split_by
from parcomp.ir.sizes import same
from parcomp.passes.partition.strategy import Local, Rule, Site, Strategy
from parcomp.runtime.cuts import Cut, Split, even_ranges

REST = "..."  # any number of dimensions, which broadcast against those of the other terms
KEPT = "_"  # a dimension that is never split
SAME = "="  # a result that every rank computes whole

# A tensor's factors, dimension by dimension. As in broadcasting, a tensor may lack the first ones.
Term = Sequence[Hashable]


@dataclass(frozen=True)
class Factors:
    """A term for each tensor argument of the operator's schema, and one for each result."""

    arguments: Sequence[Term]
    results: Sequence[Term]
    summed: frozenset[Hashable] = frozenset()
    by_position: bool = False  # whether the terms are for the tensors inside a list, one each

    @classmethod
    def parse(cls, text: str) -> "Factors":
        sides = [[term.split() for term in side.split(",")] for side in text.split("->")]
        terms = [term for side in sides for term in side]
        is_word = re.compile(r"\w+|\.\.\.|=").fullmatch
        if len(sides) != 2 or not all(all(map(is_word, t)) and t.count(REST) < 2 for t in terms):
            raise ValueError(f"{text!r} is not of the form '... k, n k -> ... n'")
        return cls(sides[0], sides[1])


@dataclass(frozen=True)
class FactorRule(Rule):
    factors: Callable[[Node], Factors | None]
    summed: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    together: tuple[str, ...] = ()  # a factor, and one of which each index serves a group of its indices
    added: frozenset[str] = frozenset()  # arguments that are added to the sum, such as a bias
    # Sets of arguments in which the operator is linear, so that it can run on addends of them.
    linear: Callable[[Node], Sequence[Sequence[str]]] = lambda node: ()
    allows: Callable[[Node, Strategy], bool] = lambda node, strategy: True
    local: Callable[[Local], Node] | None = None
    is_users: bool = field(default=False, compare=False)

    def build(self, local: Local) -> Node:
        return self.local(local) if self.local else local.unchanged()

    def terms(self, node: Node) -> list[list[Hashable]] | None:
        """The factor of each dimension of each operand and result, which is None where it is never split."""
        bound = _Bound.of(self, node)
        return None if bound is None else bound.terms

    def contracts(self, node: Node) -> bool:
        bound = _Bound.of(self, node)
        return bound is not None and len(bound.names) > 1 and bool(self.summed or bound.factors.summed)

    def strategies(self, site: Site) -> Iterator[Strategy]:
        if (bound := _Bound.of(self, site.node)) is None:
            return
        found = [
            bound.given(i, layout) for i, port in enumerate(site.ports) for layout in site.proposed(port)
        ]
        for names in self.linear(site.node):
            inputs = tuple(PARTIAL if name in names else WHOLE for name in bound.names)
            ports = (port for port, layout in zip(site.ports, inputs, strict=False) if layout is PARTIAL)
            if any(PARTIAL in site.proposed(port) for port in ports):
                found.append(Strategy(inputs, (PARTIAL,) * len(outputs(site.node))))
        for strategy in dict.fromkeys(filter(None, found)):
            pairs = zip(site.ports, strategy.layouts, strict=True)
            adds_floats = all(val(port).is_floating_point() for port, layout in pairs if layout is PARTIAL)
            if adds_floats and self.allows(site.node, strategy):
                yield strategy

    def suggestions(self, site: Site) -> Iterator[tuple[Node, Layout]]:
        if (bound := _Bound.of(self, site.node)) is None:
            return
        if self.together and isinstance(heads := bound.sizes.get(self.together[0]), int):
            mask = _deal_heads(heads, bound.sizes.get(self.together[1], 1), site.ranks)
            for port, term in zip(site.ports, bound.terms, strict=True):
                if self.together[0] in term and (layout := split_by(term.index(self.together[0]), mask)):
                    yield port, layout
        if self.contracts(site.node) and outputs(site.node):
            # A product's tokens: as many leading dimensions of its input or its result as can be dealt out.
            for index in (0, len(bound.names)):
                port, term = site.ports[index], bound.terms[index]
                tokens = (n for n in range(len(term), 0, -1) if bound.given(index, Rows(n)))
                if dims := next(tokens, None):
                    yield port, Rows(dims)


def _deal_heads(heads: int, groups: int, ranks: int) -> np.ndarray:
    """Whole groups to each rank. Where there are too few, each group's heads go to its share of the ranks."""
    size = heads // groups
    if groups >= ranks:
        return Cut.even(heads, ranks, size).mask
    mask = np.zeros((ranks, heads), dtype=bool)
    for group, (first, last) in enumerate(even_ranges(ranks, groups)):
        mask[first:last, group * size : (group + 1) * size] = Cut.even(size, last - first).mask
    return mask


class _Misfit(Exception):
    """A rule does not describe a call. For parcomp's own that is a form of the operator which runs whole."""


@dataclass(frozen=True)
class _Bound:
    """A rule fitted to one call. A dimension of size 1, or one that is never split, has the factor None."""

    rule: FactorRule
    factors: Factors
    names: list[str]  # for each operand, the argument that it is or is in
    terms: list[list[Hashable]]  # for each port
    shapes: list[list[Any]]
    sizes: dict[Hashable, Any]
    computed_whole: list[bool]

    @classmethod
    def of(cls, rule: FactorRule, node: Node) -> "_Bound | None":
        factors = rule.factors(node)
        try:
            return None if factors is None else cls._fit(rule, factors, node)
        except _Misfit as cause:
            if rule.is_users:
                raise PlanError(
                    f"the sharding rule for {node.target} does not fit its call: {cause}."
                ) from None
            return None

    @classmethod
    def _fit(cls, rule: FactorRule, factors: Factors, node: Node) -> "_Bound":
        declared = schema(node).arguments
        given = dict(zip((a.name for a in declared), node.args, strict=False)) | dict(node.kwargs)
        tensors = [a.name for a in declared if "Tensor" in str(a.type)]
        term_of = dict(zip(tensors, factors.arguments, strict=False))
        names = [name for name, value in given.items() for x in leaves(value) if isinstance(x, Node)]
        if max(outputs(node).values(), default=0) >= len(factors.results):
            raise _Misfit("it has no term for one of the results")
        written = [*(factors.arguments if factors.by_position else map(term_of.get, names))]
        written += [factors.results[i] for i in outputs(node).values()]
        shapes = [shape(port) for port in (*operands(node), *outputs(node))]

        terms: list[list[Hashable]] = []
        sizes: dict[Hashable, Any] = {}
        unfit: set[Hashable] = set()
        for term, dims in zip(written, shapes, strict=True):
            spread = [KEPT] * len(dims) if term in (None, [SAME]) else _spread(term or (), len(dims))
            if spread is None:
                raise _Misfit(f"a tensor of shape {dims} has more dimensions than its term")
            terms.append([None if n == 1 or f == KEPT else f for f, n in zip(spread, dims, strict=True)])
            for factor, n in zip(terms[-1], dims, strict=True):
                differs = not same([_raw(sizes.setdefault(factor, n))], [_raw(n)])
                if factor is not None and (differs or terms[-1].count(factor) > 1):
                    unfit.add(factor)
                if factor is not None and differs and rule.is_users:
                    raise _Misfit(f"{_name(factor)!r} is both {sizes[factor]} and {n}")
        if not (unfit | rule.whole).isdisjoint(rule.together):
            unfit.update(rule.together)
        terms = [[None if f in unfit or _name(f) in rule.whole else f for f in term] for term in terms]
        return cls(rule, factors, names, terms, shapes, sizes, [term == [SAME] for term in written])

    def given(self, port: int, layout: Layout) -> Strategy | None:
        """The strategy in which one port has this layout."""
        term = self.terms[port]
        if isinstance(layout, Split) and term[layout.dim] is not None:
            masks = self._linked(term[layout.dim], layout.cut.mask)
            if not masks or (self._is_summed(term[layout.dim]) and overlaps(layout)):
                return None
            held = [
                next((split_by(t.index(f), mask) for f, mask in masks.items() if f in t), Ellipsis)
                for t in self.terms
            ]
            return self._complete(held, list(masks))
        if isinstance(layout, Rows) and (tokens := self._leading(port, layout.dims)):
            held = [self._rows(i, tokens) for i in range(len(self.terms))]
            return self._complete(held, tokens)
        return None

    def _leading(self, port: int, dims: int) -> list[Hashable]:
        """The factors of a port's first dimensions, or nothing if these cannot be split as rows."""
        sizes = self.shapes[port][:dims]
        factors = [factor for factor, n in zip(self.terms[port], sizes, strict=False) if n != 1]
        is_bound = None in factors or not set(factors).isdisjoint(self.rule.together)
        return [] if is_bound or sizes[-1] == 1 else factors

    def _rows(self, port: int, tokens: list[Hashable]) -> Any:
        term = self.terms[port]
        if not set(tokens) & set(term):
            return Ellipsis
        dims = term.index(tokens[-1]) + 1 if tokens[-1] in term else 0
        return Rows(dims) if dims and self._leading(port, dims) == tokens else None

    def _complete(self, held: list[Any], split: list[Hashable]) -> Strategy | None:
        """`held` has each port's layout: Ellipsis where it lacks the split factors, None where none fits."""
        count, summed = len(self.names), [self._is_summed(factor) for factor in split]
        if not self.rule.local and all(layout is Ellipsis for layout in held[:count]):
            return None  # A dimension that the operator makes by itself has its size among the arguments.
        for i in (i for i, layout in enumerate(held) if layout is Ellipsis):
            if i < count:
                held[i] = PARTIAL if any(summed) and self.names[i] in self.rule.added else WHOLE
            else:
                held[i] = WHOLE if self.computed_whole[i] else PARTIAL if all(summed) else None
        return None if None in held else Strategy(tuple(held[:count]), tuple(held[count:]))

    def _is_summed(self, factor: Hashable) -> bool:
        return factor in self.factors.summed or _name(factor) in self.rule.summed

    def _linked(self, factor: Hashable, mask: np.ndarray) -> dict[Hashable, np.ndarray]:
        """With heads go their groups. A rank must have equally many heads of each group that it has."""
        heads, groups = self.rule.together or (None, None)
        if factor not in (heads, groups) or heads not in self.sizes or groups not in self.sizes:
            return {factor: mask}
        if not all(isinstance(self.sizes[f], int) for f in (heads, groups)):
            return {}
        if factor == groups:
            mask = mask.repeat(self.sizes[heads] // self.sizes[groups], axis=1)
        counts = mask.reshape(len(mask), self.sizes[groups], -1).sum(2)
        is_uniform = ((counts == 0) | (counts == counts.max(1, keepdims=True))).all()
        return {heads: mask, groups: counts > 0} if is_uniform else {}


def _spread(term: Term, ndim: int) -> list[Hashable] | None:
    """A term with one factor for each dimension. Those of `...` are numbered from its end."""
    factors = list(term)
    if REST in factors:
        at = factors.index(REST)
        factors[at : at + 1] = [(REST, i) for i in range(ndim - len(factors), -1, -1)]
    return factors[len(factors) - ndim :] if len(factors) >= ndim else None


def _name(factor: Hashable) -> Hashable:
    return factor[0] if isinstance(factor, tuple) else factor


def _raw(n: Any) -> Any:
    return getattr(n, "value", n)
