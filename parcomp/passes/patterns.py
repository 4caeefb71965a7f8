"""Matching subgraphs by structure, and replacing them.

A pattern is a name, which captures; a tuple of an operator and patterns for its leading arguments, the rest
of which must have their defaults; a list of patterns; `Either`; or a constant.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir.graph import arguments, aten, cast, inherit, packet, prune, schema, val
from parcomp.ir.program import parameter_name
from parcomp.ir.sizes import same

Found = dict[str, Any]
Rewrite = Callable[[Graph, Node], Node | None]

# Casts are looked through once anything is found, and so not at the root, which a rule replaces as it is.
BELOW_ROOT: Found = {"": None}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class Either:
    def __init__(self, *options: Any) -> None:
        self.options = options


def matches(pattern: Any, value: Any, found: Found | None = None) -> Iterator[Found]:
    """Each way in which the pattern fits, looking through casts between fp32 and bf16."""
    found = found or {}
    value = uncast(value) if found or not isinstance(pattern, tuple | Either) else value
    if isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield found | {pattern: value}
    elif isinstance(pattern, Either):
        for option in pattern.options:
            yield from matches(option, value, found)
    elif isinstance(pattern, list):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            yield from _all(pattern, list(value), found)
    elif isinstance(pattern, tuple):
        if packet(value) is pattern[0]:
            yield from _operator(list(pattern[1:]), value, found | BELOW_ROOT)
    elif isinstance(pattern, float):
        if isinstance(value, int | float) and math.isclose(value, pattern, rel_tol=1e-7):
            yield found
    elif value == pattern:
        yield found


def match(pattern: Any, value: Any, found: Found | None = None) -> Found | None:
    """The first of `matches`, if there is one."""
    return next(matches(pattern, value, found), None)


def _operator(patterns: list[Any], node: Node, found: Found) -> Iterator[Found]:
    given = list(arguments(node).values() if schema(node) else node.args)
    defaults = [a.default_value for a in schema(node).arguments] if schema(node) else []
    if given[len(patterns) :] == defaults[len(patterns) :] and len(given) >= len(patterns):
        yield from _all(patterns, given, found)
        if packet(node) in (aten.add, aten.mul):
            yield from _all(patterns, [given[1], given[0]], found)


def _all(patterns: list[Any], values: list[Any], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in matches(patterns[0], values[0], found):
        yield from _all(patterns[1:], values[1:], more)


def uncast(value: Any) -> Any:
    """The value before casts that only widen it, or round it to the dtype that it was computed from.

    A fused kernel computes in fp32 and rounds once, so these change nothing but the rounding. A cast to bf16
    in a graph that computes in fp32 is the model's own, and stays.
    """
    while packet(value) is aten._to_copy and set(value.kwargs) == {"dtype"}:
        dtypes = {val(value).dtype, val(value.args[0]).dtype}
        if dtypes != {torch.float32, torch.bfloat16} or not _computes_in_bf16(value.graph):
            break
        value = value.args[0]
    return value


def _computes_in_bf16(graph: Graph) -> bool:
    inputs = graph.find_nodes(op="placeholder", sort=False)
    weights = (x for x in inputs if "span" in x.meta or parameter_name(x))
    return any(val(weight).dtype == torch.bfloat16 for weight in weights)


def suits_kernel(*nodes: Any) -> bool:
    return all(isinstance(x, Node) and val(x).dtype in _KERNEL_DTYPES and val(x).ndim for x in nodes)


def is_last(dim: Any, node: Node) -> bool:
    return dim in (-1, val(node).ndim - 1)


def rewrite(graph: Graph, rule: Rewrite) -> None:
    """Replaces each node for which the rule builds another. The replacement is cast to the node's dtype."""
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        before = node.prev
        with graph.inserting_before(node):
            new = rule(graph, node) if node.users else None
            if new is None:
                continue
            assert same(val(new).shape, val(node).shape), f"{rule.__name__} changed a shape"
            new = cast(graph, new, val(node).dtype)
        added = node.prev
        while added is not before:
            inherit(added, node)
            added = added.prev
        node.replace_all_uses_with(new)
    prune(graph)
