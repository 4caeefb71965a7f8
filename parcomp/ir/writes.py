"""How a write in place is said without one: the new value, and its way back up through views."""

from typing import Any

from torch.fx import Graph, Node

from parcomp.errors import TraceError
from parcomp.ir.graph import alike, arguments, aten, call, cast, is_item, packet, refusal, schema, shape, val

_RENAMED = {"normal_": "normal_functional", "__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}


def out_of_place(node: Node) -> Any:
    """The operator that returns what this one writes to its first argument."""
    declared = schema(node).arguments
    written = [i for i, a in enumerate(declared) if a.alias_info is not None and a.alias_info.is_write]
    name = schema(node).name.split("::")[1]
    twin = getattr(aten, _RENAMED.get(name, name.removesuffix("_")), None)
    if written == [0] and twin is not None and isinstance(node.args[0], Node):
        for overload in (getattr(twin, name) for name in twin.overloads()):
            kinds = [str(a.type) for a in overload._schema.arguments]
            if not overload._schema.is_mutable and kinds == [str(a.type) for a in declared]:
                return overload
    raise _no_twin(node)


def into_out(graph: Graph, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    """What an operator puts in its `out` argument."""
    declared = [(a.name, str(a.type)) for a in schema(node).arguments if a.name != "out"]
    for overload in (getattr(packet(node), name) for name in packet(node).overloads()):
        own = overload._schema
        if not own.is_mutable and [(a.name, str(a.type)) for a in own.arguments] == declared:
            value = call(graph, overload, *args, **{k: x for k, x in kwargs.items() if k != "out"})
            # Otherwise `out` would be resized, or would decide the dtype in which the operator computes.
            if alike(value, kwargs["out"]):
                return value
    raise _no_twin(node)


def _no_twin(node: Node) -> TraceError:
    return refusal(node, f"{node.target} writes to its arguments. Use a form that returns its result.")


def new_value(graph: Graph, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    """What the first argument holds after the write."""
    written = args[0]
    if target in (aten.copy.default, aten.fill.Tensor) and isinstance(args[1], Node):
        spread = call(graph, aten.expand.default, cast(graph, args[1], val(written).dtype), shape(written))
        return call(graph, aten.clone.default, spread)
    if target.overloadpacket in (aten.copy, aten.fill, aten.zero):
        return call(graph, aten.full_like.default, written, args[1] if len(args) > 1 else 0)
    return cast(graph, call(graph, target, *args, **kwargs), val(written).dtype)


def scatter(graph: Graph, write: Node, view: Node, parent: Node, value: Node) -> Node:
    """What `parent` holds once its `view` holds `value`."""
    op = packet(view)
    if op in (aten.slice, aten.select, aten.diagonal):
        inverse = getattr(aten, f"{op.__name__}_scatter").default
        return call(graph, inverse, parent, value, *list(arguments(view).values())[1:])
    if op in (aten.reshape, aten.unsqueeze, aten.unflatten):
        return call(graph, aten.reshape.default, value, shape(parent))
    if op in (aten.transpose, aten.t, aten.mT, aten.numpy_T, aten.swapaxes, aten.swapdims):
        return call(graph, view.target, value, *view.args[1:])
    if op is aten.permute:
        order = [dim % val(view).ndim for dim in arguments(view)["dims"]]
        return call(graph, aten.permute.default, value, [order.index(dim) for dim in range(len(order))])
    maker = getattr(packet(view.args[0]) if is_item(view) else op, "__name__", op)
    raise refusal(write, f"it writes in place to a view made by {maker}. Compute a new tensor.")
