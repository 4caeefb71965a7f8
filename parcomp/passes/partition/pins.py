"""The plan's `split`: modules whose split the user has fixed or forbidden. A node's meta `pin` says which."""

import difflib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.fx import Graph, Node

from parcomp.errors import PlanError
from parcomp.ir.graph import operands, packet
from parcomp.ir.layout import PARTIAL, WHOLE, Layout
from parcomp.ir.operators import ops
from parcomp.ir.program import parameter_name, span
from parcomp.passes.partition.matrices import matrices, weights_behind
from parcomp.passes.partition.strategy import Strategy
from parcomp.runtime.cuts import Split

T = TypeVar("T")


def check_names(model: nn.Module, pins: Mapping[str, str]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in pins:
        if not any(fnmatchcase(name, pattern) for name in names):
            endings = [f"*.{pattern}"] if any(name.endswith(f".{pattern}") for name in names) else []
            nearest = endings or difflib.get_close_matches(pattern, names, n=1, cutoff=0)
            raise PlanError(
                f"split names {pattern!r}, which matches no module. The nearest is {nearest[0]!r}."
            )


def pin_of(path: str, pins: Mapping[str, str]) -> str | None:
    """What the last pattern says that matches this module or one around it."""
    parts = path.split(".")
    around = [".".join(parts[:n]) for n in range(1, len(parts) + 1)]
    return next((pins[x] for x in reversed(list(pins)) if any(fnmatchcase(name, x) for name in around)), None)


def mark(graph: Graph, pins: Mapping[str, str]) -> None:
    """A module that is never called, as `nn.MultiheadAttention.out_proj`, pins the readers of its weights."""
    called = {node.meta.get("module", "") for node in graph.nodes}
    owners: dict[Node, str] = {}
    for node in graph.nodes if pins else ():
        if (name := parameter_name(node)) and (owner := name.rpartition(".")[0]) not in called:
            owners[node] = owner
        if node.op != "call_function":
            continue
        read = [owners[x] for x in node.all_input_nodes if x in owners]
        if read and len(node.all_input_nodes) == 1:
            owners[node] = read[0]
        found = (pin_of(path, pins) for path in (*read, node.meta.get("module", "")))
        if pin := next(filter(None, found), None):
            node.meta["pin"] = pin


def forbids(node: Node) -> bool:
    return bool(node.meta.get("pin") == "none")


def demands(node: Node) -> bool:
    return node.meta.get("pin") in ("column", "row") and bool(matrices(node))


def narrowed(node: Node, strategies: dict[Strategy, T], must_hold: bool) -> dict[Strategy, T]:
    """The strategies that a node's pin leaves. Once the weights are stored, they hold a demand themselves."""
    if forbids(node):
        return {s: x for s, x in strategies.items() if not any(isinstance(y, Split) for y in s.layouts)}
    if not (must_hold and demands(node)):
        return strategies
    pin = node.meta["pin"]
    left = {s: x for s, x in strategies.items() if direction(node, s) == pin}
    if not left:
        works = sorted({direction(node, s) for s in strategies})
        raise PlanError(
            f"split asks for {pin!r} in {node.meta.get('module')!r}, whose matrix cannot be dealt out to "
            f"that many ranks in that way. Use {' or '.join(map(repr, works))} for it, or a smaller tp."
        )
    return left


def check_stored(node: Node, strategy: Strategy, stored: Callable[[Node], Layout]) -> None:
    """A tied weight is stored in one way, which may not suit every module that holds it."""
    for index in matrices(node) if demands(node) else ():
        matrix = operands(node)[index]
        (weight,) = weights_behind(matrix)
        if stored(weight) is WHOLE or (matrix is weight and stored(weight) != strategy.inputs[index]):
            raise PlanError(
                f"split asks for {node.meta['pin']!r} in {node.meta.get('module')!r}, and another use of "
                f"{span(weight).names[0]} needs it otherwise. Pin only one of the modules that share it."
            )


def direction(node: Node, strategy: Strategy) -> str:
    """Megatron's words: "row" splits what a product sums over, and "column" what it gives."""
    if not any(isinstance(strategy.inputs[i], Split) for i in matrices(node)):
        return "none"
    return "row" if PARTIAL in strategy.outputs and packet(node) is not ops.linear_cross_entropy else "column"
