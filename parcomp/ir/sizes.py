"""Sizes that are known only when a call is made, and the conditions on them under which a graph holds."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from parcomp.torch_private import FakeTensorMode, PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class Size:
    """An operator's argument that is computed from the call's sizes. It is no node, so it pins no tensor."""

    value: torch.SymInt | torch.SymFloat | torch.SymBool

    @property
    def expr(self) -> sympy.Basic:
        return self.value.node.expr

    def __repr__(self) -> str:
        return str(self.expr)


def size(value: Any) -> Any:
    """A number as a graph holds it: a Size if it varies, else plain."""
    if not isinstance(value, SYMBOLIC):
        return value
    expr = value.node.expr
    return Size(value) if expr.free_symbols else value.node.pytype(expr)


def same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every call. Unlike `==`, this adds no condition to the graph."""
    return [repr(size(n)) for n in one] == [repr(size(n)) for n in other]


@dataclass(frozen=True, eq=False)
class Dimension:
    """A dimension of an input that may vary."""

    name: str
    symbol: sympy.Symbol
    value: torch.SymInt
    input: int
    dim: int


@dataclass(frozen=True)
class Symbols:
    """The varying dimensions of one trace. Its fake mode records every assumption made about them."""

    mode: FakeTensorMode
    dimensions: tuple[Dimension, ...]

    def free(self) -> dict[sympy.Symbol, Dimension]:
        """The symbols that sizes are written in, each with the first dimension that equals it."""
        found: dict[sympy.Symbol, Dimension] = {}
        for dimension in self.dimensions:
            if dimension.value.node.expr.is_Symbol:
                found.setdefault(dimension.value.node.expr, dimension)
        return found

    def names(self, sizes: Iterable[Size] | None = None) -> list[str]:
        """The names of the free symbols that these sizes use, or of all of them."""
        used = self.free() if sizes is None else {symbol for s in sizes for symbol in s.expr.free_symbols}
        return [d.name for symbol, d in self.free().items() if symbol in used]

    def source(self, size: Size) -> str:
        """A size as Python, in those names."""
        names = {symbol: sympy.Symbol(d.name, **symbol.assumptions0) for symbol, d in self.free().items()}
        return re.sub(r"(?<!\*)\*(?!\*)", " * ", PythonPrinter().doprint(size.expr.xreplace(names)))

    def conditions(self) -> list[sympy.Basic]:
        """What tracing and the passes have assumed so far."""
        env: Any = self.mode.shape_env
        found = [guard.expr for guard in env.guards]
        found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        for symbol in (d.symbol for d in self.dimensions):
            bounds = env.var_to_range[symbol]
            found += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
            found += [sympy.Eq(symbol, env.replacements[symbol])] if symbol in env.replacements else []
        known = {d.symbol for d in self.dimensions}
        return [c for c in dict.fromkeys(found) if c is not sympy.true and c.free_symbols <= known]

    def solve(self, given: Mapping[sympy.Expr, int]) -> dict[sympy.Symbol, int]:
        """The symbols that these sizes fix, by themselves or through the conditions' equalities."""
        known = {expr: n for expr, n in given.items() if expr.is_Symbol}
        equalities = [sympy.Eq(expr, n) for expr, n in given.items() if expr not in known]
        equalities += [x for x in self.conditions() if isinstance(x, sympy.Eq)]
        for _ in equalities:
            for left in (x.subs(known) for x in equalities if not x.free_symbols <= known.keys()):
                if len(unknown := list(left.free_symbols)) == 1 and (left.lhs - left.rhs).is_polynomial():
                    known.update((unknown[0], int(n)) for n in sympy.solve(left) if n.is_Integer and n >= 0)
        return known

    def guard(self, waived: Collection[sympy.Basic] = ()) -> Callable[..., bool]:
        """A function of the dimensions' values that says whether the graph holds for them."""
        conditions = (condition for condition in self.conditions() if condition not in waived)
        test = " and ".join(f"({PythonPrinter().doprint(condition)})" for condition in conditions) or "True"
        names = ", ".join(d.symbol.name for d in self.dimensions)
        return eval(f"lambda {names}: {test}", {"math": math, "torch": torch})

    def domain(self, traced: Shapes) -> "Domain":
        """By what has been assumed so far. `traced` are the shapes of the call that was traced."""
        varying = {(d.input, d.dim) for d in self.dimensions}
        sizes = ((i, dim, n) for i, shape in enumerate(traced) for dim, n in enumerate(shape))
        return Domain(
            self.dimensions, self.free(), tuple(x for x in sizes if x[:2] not in varying), self.guard()
        )


@dataclass(frozen=True)
class Domain:
    """The shapes of a call's tensors for which a graph holds."""

    dimensions: tuple[Dimension, ...]
    free: Mapping[sympy.Symbol, Dimension]
    fixed: tuple[tuple[int, int, int], ...]  # (input, dim, size) for every other dimension
    guard: Callable[..., bool]

    def sizes(self, shapes: Shapes) -> dict[sympy.Symbol, int]:
        return {symbol: shapes[d.input][d.dim] for symbol, d in self.free.items()}

    def with_tokens(self) -> "Domain":
        """Less the calls with an empty sequence, which no guard excludes: symbols are taken as positive."""
        lengths = [index for index, d in enumerate(self.dimensions) if d.dim]
        return replace(self, guard=lambda *sizes: all(sizes[i] for i in lengths) and self.guard(*sizes))

    def holds(self, shapes: Shapes) -> bool:
        varying = (shapes[d.input][d.dim] for d in self.dimensions)
        return all(shapes[i][dim] == n for i, dim, n in self.fixed) and self.guard(*varying)
