"""A trace as JSON, and back. Nodes of one type share one fake tensor, which makes reading it quick."""

import base64
import json
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.cache.fingerprint import tensor_bytes
from parcomp.cache.folder import Uncacheable
from parcomp.cache.structures import decode, encode
from parcomp.cache.symbols import Misfit, Sizes, encode_expression, encode_symbols
from parcomp.ir.graph import call, packet, schema, val
from parcomp.ir.program import Kind, Source, Trace
from parcomp.ir.sizes import SYMBOLIC, Size, size
from parcomp.torch_private import OpOverload
from parcomp.trace.signature import Call

_OWN = ("aten", "parcomp")


def encode_trace(trace: Trace) -> dict[str, Any]:
    numbers = {node: i for i, node in enumerate(trace.graph.nodes)}
    sources = [node.meta["source"] for node in numbers if "source" in node.meta]
    table: dict[str, int] = {}

    def shared(data: Any) -> int:
        return table.setdefault(json.dumps(data), len(table))

    def other(value: Any) -> list[Any] | None:
        if isinstance(value, Node):
            return ["node", numbers[value]]
        if isinstance(value, Source):
            constant = None if value.constant is None else _encode_constant(value.constant)
            return ["source", value.kind.value, value.name, value.index, constant]
        return _encode_type(value)

    nodes = []
    for node in numbers:
        given = encode((node.args, list(node.kwargs.items())), other)
        meta = {name: shared(encode(value, other)) for name, value in node.meta.items()}
        nodes.append([node.op, node.name, shared(_encode_target(node)), given, meta])
    return {
        "symbols": encode_symbols(trace.symbols),
        "table": list(map(json.loads, table)),
        "nodes": nodes,
        "updated": [sources.index(source) for source in trace.updated],
    }


def decode_trace(data: dict[str, Any], given: Call) -> Trace:
    sizes, graph = Sizes(data["symbols"], given), Graph()
    nodes: list[Node] = []
    table: dict[int, Any] = {}

    def other(tag: str, *fields: Any) -> Any:
        if tag == "node":
            return nodes[fields[0]]
        if tag == "source":
            kind, name, index, constant = fields
            return Source(Kind(kind), name, index, constant and _decode_constant(*constant))
        if tag == "tensor":
            return _decode_tensor(sizes, *fields)
        if tag == "operator":
            return _decode_operator(*fields)
        return Size(sizes.value(*fields)) if tag == "size" else sizes.value(*fields)

    def shared(index: int) -> Any:
        if index not in table:
            table[index] = decode(data["table"][index], other)
        return table[index]

    for op, name, target, arguments, meta in data["nodes"]:
        args, kwargs = decode(arguments, other)
        nodes.append(node := graph.create_node(op, shared(target), args, dict(kwargs), name))
        node.meta.update({key: shared(index) for key, index in meta.items()})
        if schema(node) is not None and shared(target).namespace not in _OWN:
            _check_type(node)
    sources = [node.meta["source"] for node in nodes if "source" in node.meta]
    return Trace(graph, sizes.symbols, tuple(sources[index] for index in data["updated"]))


def _check_type(node: Node) -> None:
    """Another library's operator may have been given another type since."""
    again = call(node.graph, node.target, *node.args, **node.kwargs)
    node.graph.erase_node(again)
    if _layout(val(again)) != _layout(val(node)):
        raise Misfit(f"{node.target} returns another type")


def _layout(value: Any) -> Any:
    return encode(value, lambda x: _encode_type(x.detach() if isinstance(x, torch.Tensor) else x))


def _encode_target(node: Node) -> Any:
    if node.op != "call_function":
        return node.target
    if packet(node) is operator.getitem:
        return ["operator"]
    if not isinstance(node.target, OpOverload):
        raise Uncacheable(f"it calls {node.target}")
    if node.target.namespace == "parcomp_trace":
        raise Uncacheable("it uses a torch.autograd.Function")
    return ["operator", str(node.target), str(schema(node))]


def _decode_operator(name: str | None = None, declared: str = "") -> Any:
    if name is None:
        return operator.getitem
    found = operator.attrgetter(name)(torch.ops)
    if not isinstance(found, OpOverload) or str(found._schema) != declared:
        raise Misfit(f"{name} is declared otherwise")
    return found


def _encode_type(value: Any) -> list[Any] | None:
    if isinstance(value, Size):
        return ["size", encode_expression(value.expr), value.value.node.pytype.__name__]
    if isinstance(value, SYMBOLIC):
        return ["number", encode_expression(value.node.expr), value.node.pytype.__name__]
    if not isinstance(value, torch.Tensor):
        return None
    if value.layout is not torch.strided or value.is_conj() or value.is_neg():
        raise Uncacheable("it makes a sparse or conjugated tensor")
    shape, strides = (
        [encode_expression(n.expr) if isinstance(n, Size) else n for n in map(size, numbers)]
        for numbers in (value.shape, value.stride())
    )
    return ["tensor", shape, strides, encode(value.dtype), str(value.device), value.requires_grad]


def _decode_tensor(sizes: Sizes, shape: Any, strides: Any, dtype: Any, device: str, needs_grad: bool) -> Any:
    mode: Any = sizes.symbols.mode
    # torch asks about the strides of a tensor that it makes, and the trace made these in other ways.
    with mode, mode.shape_env.suppress_guards():
        return torch.empty_strided(
            [sizes.value(n) for n in shape],
            [sizes.value(n) for n in strides],
            dtype=decode(dtype),
            device=device,
            requires_grad=needs_grad,
        )


def _encode_constant(tensor: torch.Tensor) -> list[Any]:
    return [list(tensor.shape), encode(tensor.dtype), base64.b64encode(tensor_bytes(tensor)).decode()]


def _decode_constant(shape: list[int], dtype: Any, text: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=decode(dtype), device="cpu")
    memoryview(tensor.view(-1).view(torch.uint8).numpy())[:] = base64.b64decode(text)  # type: ignore[arg-type]
    return tensor
