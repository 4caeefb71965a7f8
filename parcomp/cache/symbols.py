"""A trace's varying sizes as JSON, and their return into a new ShapeEnv with the sizes of another call."""

import json
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from parcomp.cache.folder import Uncacheable
from parcomp.ir.sizes import Symbols
from parcomp.torch_private import size_functions
from parcomp.trace.export import fresh_symbols
from parcomp.trace.signature import Call

_RELATIONS = (sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
_FUNCTIONS = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (
        *(*_RELATIONS, sympy.And, sympy.Or, sympy.Not, sympy.Add, sympy.Mul, sympy.Pow, sympy.Mod),
        *(sympy.Max, sympy.Min, sympy.Abs, sympy.floor, sympy.ceiling),
        *(x for x in vars(size_functions).values() if isinstance(x, type) and issubclass(x, sympy.Basic)),
    )
}
_KINDS = {"int": (int, torch.SymInt), "float": (float, torch.SymFloat), "bool": (bool, torch.SymBool)}


class Misfit(Exception):
    """An entry does not serve this call."""


def encode_expression(expr: Any) -> Any:
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if expr.is_Symbol:
        return expr.name
    if expr.is_Integer:
        return int(expr)
    if expr.is_Rational:
        return ["ratio", expr.p, expr.q]
    if expr.is_Float and sympy.Float(float(expr)) == expr:
        return float(expr)
    if (name := f"{type(expr).__module__}.{type(expr).__name__}") in _FUNCTIONS:
        return [name, *map(encode_expression, expr.args)]
    raise Uncacheable(f"the size {expr} cannot be written down")


def encode_symbols(symbols: Symbols) -> dict[str, Any]:
    env: Any = symbols.mode.shape_env
    if any(env.deferred_runtime_asserts.values()):
        raise Uncacheable("it makes assertions about sizes that are not known until it runs")
    return {
        # First, since asking what a symbol equals shortens the chains of equalities among the conditions.
        "dimensions": [
            [d.name, d.symbol.name, d.input, d.dim, encode_expression(d.value.node.expr)]
            for d in symbols.dimensions
        ],
        "guards": [encode_expression(guard.expr) for guard in env.guards],
        "conditions": [encode_expression(condition) for condition in symbols.conditions()],
    }


class Sizes:
    """The symbols of an entry, once they have been made to assume all that its trace assumed."""

    def __init__(self, data: dict[str, Any], call: Call) -> None:
        self.symbols = fresh_symbols(call)
        env: Any = self.symbols.mode.shape_env
        self._env = env
        self._by_name = {d.symbol.name: d.symbol for d in self.symbols.dimensions}
        self._values: dict[str, Any] = {}
        sizes = {d.symbol: sympy.Integer(call.tensors[d.input].shape[d.dim]) for d in self.symbols.dimensions}
        for condition in map(self._expression, data["conditions"]):
            if condition.xreplace(sizes) is not sympy.true:
                raise Misfit(f"it assumes {condition}")
        for guard in data["guards"]:
            env.evaluate_expr(self._expression(guard))
        found = encode_symbols(self.symbols)
        if (found["dimensions"], found["conditions"]) != (data["dimensions"], data["conditions"]):
            raise Misfit("its assumptions about sizes come out otherwise")

    def value(self, data: Any, kind: str = "int") -> Any:
        if type(data) is int and kind == "int":
            return data
        if (text := json.dumps([kind, data])) not in self._values:
            plain, symbolic = _KINDS[kind]
            expr = self._expression(data)
            if encode_expression(expr) != data:
                raise Misfit(f"the size {expr} comes out otherwise")
            self._values[text] = symbolic(SymNode(expr, self._env, plain, None))
        return self._values[text]

    def _expression(self, data: Any) -> Any:
        match data:
            case bool():
                return sympy.true if data else sympy.false
            case int():
                return sympy.Integer(data)
            case float():
                return sympy.Float(data)
            case str():
                return self._by_name[data]
            case ["ratio", int(numerator), int(denominator)]:
                return sympy.Rational(numerator, denominator)
        function, operands = _FUNCTIONS[data[0]], list(map(self._expression, data[1:]))
        return function(*operands, evaluate=False) if function in _RELATIONS else function(*operands)
