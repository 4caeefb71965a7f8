"""Reading and building FX graphs.

Every graph here is functional: no operator writes to its arguments. A node's meta holds `val` (a fake
tensor, or a list of them), `needs_grad`, and where known `module` and `line`, its origin in the model.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from parcomp.errors import TraceError
from parcomp.ir.sizes import Size, same, size
from parcomp.torch_private import (
    OpOverload,
    PythonReferenceAnalysis,
    enable_python_dispatcher,
    pytree,
    sympy_interp,
)

aten: Any = torch.ops.aten

# The meta that a node hands on to whatever replaces it.
_INHERITED = ("module", "line", "layout", "pin", "own_seed", "share_seed")

_READ_ONLY_TYPE = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.detach),
)


def val(node: Any) -> Any:
    return node.meta["val"]


def inherit(new: Node, old: Node) -> None:
    """A pin that the new node has already came from the matrix that it reads, and stays."""
    kept = new.meta.keys() & {"pin"}
    new.meta.update({key: old.meta[key] for key in _INHERITED if key in old.meta and key not in kept})


def set_origin(new: Node, origin: Mapping[str, Any]) -> None:
    """Gives a node the module and the line that another's meta has."""
    new.meta.update({key: origin[key] for key in ("module", "line") if key in origin})


def shape(node: Any) -> list[Any]:
    """A node's shape, fit to be an operator's argument."""
    return [size(n) for n in val(node).shape]


def alike(one: Node, other: Node) -> bool:
    """Whether two tensors have one dtype, and one shape for every call."""
    return same(val(one).shape, val(other).shape) and val(one).dtype == val(other).dtype


def packet(node: Any) -> Any:
    """A node's operator without its overload, or None for anything that is not a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def schema(node: Node) -> Any:
    return node.target._schema if isinstance(node.target, OpOverload) else None


def arguments(node: Node) -> dict[str, Any]:
    """All of an operator's arguments by name, defaults included."""
    declared = schema(node).arguments
    given = dict(zip((a.name for a in declared), node.args, strict=False)) | dict(node.kwargs)
    return {a.name: given.get(a.name, a.default_value) for a in declared}


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return found


def sizes_in(nodes: Iterable[Node]) -> list[Size]:
    return [x for node in nodes for x in leaves((node.args, node.kwargs)) if isinstance(x, Size)]


def is_item(node: Any) -> bool:
    """Whether a node picks one result of an operator that has several."""
    return packet(node) is operator.getitem


def operands(node: Node) -> list[Node]:
    """A call's tensor arguments in order, each as often as it is passed."""
    return [x for x in leaves((node.args, node.kwargs)) if isinstance(x, Node)]


def outputs(node: Node) -> dict[Node, int]:
    """The nodes that stand for a call's results, with their numbers. Unused results have none."""
    if isinstance(node.meta.get("val"), torch.Tensor):
        return {node: 0}
    return {user: user.args[1] for user in node.users if is_item(user)}  # type: ignore[misc]


def is_foreign(node: Node) -> bool:
    """Whether this is another library's operator, whose backward may not be linear."""
    return schema(node) is not None and not schema(node).name.startswith(("aten::", "parcomp::"))


def is_view(node: Node) -> bool:
    """Whether a node's value may share memory with its first argument."""
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_check(node: Node) -> bool:
    """Whether a node is an assertion of the model's, which runs though nothing reads it."""
    return packet(node) is aten._assert_async


def placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def newest(graph: Graph) -> Node | None:
    return next(iter(reversed(graph.nodes)), None)


def added_since(graph: Graph, last: Node | None) -> list[Node]:
    """The nodes that follow what was the `newest` of a graph that is being built."""
    return list(itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)))


def results(graph: Graph) -> list[Any]:
    return leaves(graph.output_node().args[0])


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """The roots and all that they depend on, without looking behind a node for which `stop` holds."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [] if stop(node) else node.all_input_nodes
    return seen


def prune(graph: Graph) -> None:
    """Erases what no result depends on. Placeholders stay."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not is_check(node):
            graph.erase_node(node)


def carries_grad(target: Any, inputs: Iterable[Node], value: Any) -> bool:
    """Whether a gradient may flow into a result. It errs towards yes; differentiation finds the truth."""
    tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]
    return (
        getattr(target, "overloadpacket", None) not in _READ_ONLY_TYPE
        and any(t.is_floating_point() or t.is_complex() for t in tensors)
        and any(node.meta["needs_grad"] for node in inputs)
    )


def call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, and works out its type."""
    node = graph.call_function(target, args, kwargs)

    def fake(x: Any) -> Any:
        return val(x) if isinstance(x, Node) else x.value if isinstance(x, Size) else x

    fake_args, fake_kwargs = map_aggregate((args, kwargs), fake)
    with enable_python_dispatcher(), torch.no_grad():
        value = target(*fake_args, **fake_kwargs)
    node.meta.update(val=value, needs_grad=carries_grad(target, node.all_input_nodes, value))
    return node


def item(graph: Graph, node: Node, index: int) -> Node:
    return call(graph, operator.getitem, node, index)


def cast(graph: Graph, node: Node, dtype: torch.dtype) -> Node:
    return node if val(node).dtype == dtype else call(graph, aten._to_copy.default, node, dtype=dtype)


def evaluate(
    nodes: Iterable[Node], values: dict[Node, Any], sizes: Mapping[sympy.Symbol, Any], device: torch.device
) -> None:
    """Runs the calls among `nodes`, adding their results to `values`."""

    def load(x: Any) -> Any:
        if isinstance(x, Size):
            return sympy_interp(PythonReferenceAnalysis, dict(sizes), x.expr)
        return values[x] if isinstance(x, Node) else device if isinstance(x, torch.device) else x

    for node in nodes:
        if callable(node.target):
            args, kwargs = map_aggregate((node.args, node.kwargs), load)
            values[node] = node.target(*args, **kwargs)


def untraceable(module: str | None, line: str | None, cause: str) -> TraceError:
    """The error for a model that cannot be compiled, pointing at the place in it."""
    where = f"module {module!r}" if module else "the model"
    return TraceError(f"cannot trace {where}: {cause}" + (f"\n  {line}" if line else ""))


def refusal(node: Node, cause: str) -> TraceError:
    return untraceable(node.meta.get("module"), node.meta.get("line"), cause)
