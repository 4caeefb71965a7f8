"""Whether a call in a graph that torch traced gave back its argument, a view of it, or new memory.

A schema does not settle that: `flatten` may do any of the three, and `einsum` declares no view and may make
one. The fake tensors that were recorded with the call do.
"""

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from parcomp.ir.graph import arguments, aten, is_item, packet, schema, val
from parcomp.ir.sizes import same
from parcomp.torch_private import can_view, enable_python_dispatcher

CASTS = (aten.to, aten.type_as)
# These are there so that pieces can be written to as tensors of their own, as in torch's recurrent cells.
_UNSAFE = (aten.unsafe_chunk, aten.unsafe_split, aten.unsafe_split_with_sizes)
_APART = (aten.lift_fresh_copy, *_UNSAFE)  # The first copies, though its fake result does not.


def handed_back(node: Node) -> Node | None:
    """The argument that a call's result is: the very tensor, with its gradient even under `no_grad`.

    From there on the traced graph names that tensor by the call, also where the model ignored the result.
    """
    op = packet(node)
    if op in (*CASTS, aten.contiguous, aten.dropout, aten.dropout_, aten.lift_fresh):
        return node.all_input_nodes[0] if _has_nothing_to_do(node) else None
    alike = [x for x in viewed(node) if same(val(x).shape, val(node).shape)]
    if not alike or op in (aten.detach, aten.alias):
        return None
    # Each recorded tensor is a snapshot, so only a new call can tell the tensor from a view of all of it.
    maker = _maker(node)
    args, kwargs = map_arg((maker.args, maker.kwargs), val)
    with enable_python_dispatcher(), torch.no_grad():
        result = maker.target(*args, **kwargs)  # type: ignore[operator]
    result = result[node.args[1]] if is_item(node) else result
    return next((x for x in alike if val(x) is result), None)


def viewed(node: Node) -> list[Node]:
    """The arguments in whose memory a result lies, where one of torch's operators made it without a write."""
    maker = _maker(node)
    if schema(maker) is None or schema(maker).is_mutable or not schema(maker).name.startswith("aten::"):
        return []
    return [] if packet(maker) in _APART else [x for x in maker.all_input_nodes if _share_memory(node, x)]


def cut_unsafely_from(node: Node) -> Node | None:
    """The tensor of which this is a piece, where autograd is not told that they share memory."""
    return _maker(node).all_input_nodes[0] if is_item(node) and packet(_maker(node)) in _UNSAFE else None


def reshapes_in_place(node: Node) -> bool:
    """Whether a reshape made a view, and not a copy."""
    source = node.all_input_nodes[0]
    if packet(node) in (aten.view, aten.view_as) or _share_memory(node, source):
        return True
    return source.op == "placeholder" and bool(val(source).is_contiguous())


def is_view_after_all(reshape: Node) -> bool:
    """A trace copies unless a view is possible at all sizes. This asks of the traced ones, under a guard."""
    return can_view(val(reshape.all_input_nodes[0]), val(reshape).shape)


def _has_nothing_to_do(node: Node) -> bool:
    op, source = packet(node), node.all_input_nodes[0]
    if op in (aten.dropout, aten.dropout_):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if op in CASTS and (val(node).dtype != val(source).dtype or arguments(node).get("copy")):
        return False
    keeps_layout = arguments(node).get("memory_format") in (None, torch.preserve_format)
    return (keeps_layout and op is not aten.contiguous) or _share_memory(node, source)


def _maker(node: Node) -> Node:
    return node.all_input_nodes[0] if is_item(node) else node


def _share_memory(one: Node, other: Node) -> bool:
    first, second = one.meta.get("val"), other.meta.get("val")
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return False
    try:
        return first.untyped_storage() is second.untyped_storage()
    except NotImplementedError:  # A sparse tensor has none, nor has one inside vmap.
        return False
