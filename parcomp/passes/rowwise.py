"""What the passes that run a call on other rows share: those for padding, `cp` and microbatches."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from parcomp.ir.graph import arguments, aten, is_foreign, outputs, packet, schema, shape, sizes_in, val

RESHAPES = (aten.reshape, aten.unsqueeze, aten.unflatten)
TOLD_A_SHAPE = (aten.reshape, aten.unflatten, aten.expand)
# These do not broadcast: an operand of size 1 means the first row.
SCATTERS = (aten.scatter, aten.scatter_add)


def dims(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A shape as integers and expressions, which compare without adding a condition to the graph."""
    found = (n.node.expr if isinstance(n, torch.SymInt) else n for n in tensor.shape)
    return tuple(n if isinstance(n, int) or n.free_symbols else int(n) for n in found)


def signature(node: Node) -> object:
    """All that a rule can see of a call."""
    types = map_arg((node.args, tuple(node.kwargs.items())), lambda x: _shapes(val(x)))
    return node.target, types, tuple(outputs(node).values())


def may_skip_rows(node: Node) -> bool:
    """Whether a call stays right on fewer rows, or on more that get no gradient, if its rule splits them."""
    # Another library's backward need not give zero for a gradient of zero.
    if schema(node) is None or is_foreign(node) or not outputs(node):
        return False
    if packet(node) is aten.embedding and arguments(node)["scale_grad_by_freq"]:
        return False
    # A size that is only a number to compute with keeps its value. One that says where to cut would not fit.
    is_number = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return not sizes_in([node]) or is_number or packet(node) is aten.expand


def restate_shape(node: Node) -> None:
    """Makes a call that is told its result's shape ask for that of its type, which has other rows now."""
    node.target = aten.expand.default if packet(node) is aten.expand else aten.reshape.default
    node.args, node.kwargs = (node.args[0], shape(node)), {}


def _shapes(value: Any) -> Any:
    return (dims(value), value.dtype) if isinstance(value, torch.Tensor) else None
