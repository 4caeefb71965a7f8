"""Prints one call as a Python expression, the way a person would write it where there is such a way."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from parcomp import kernels
from parcomp.ir.exchanges import group_of, is_exchange
from parcomp.ir.graph import aten, leaves, packet, refusal, schema, val
from parcomp.ir.launch import Launch
from parcomp.ir.operators_context import TAKE_CHUNKS
from parcomp.ir.sizes import Size, Symbols, size
from parcomp.runtime.context import Context
from parcomp.runtime.exchange import Exchange
from parcomp.runtime.experts import Experts

_INFIX = {
    aten.add.Tensor: "+",
    aten.sub.Tensor: "-",
    aten.mul.Tensor: "*",
    aten.mul.Scalar: "*",
    aten.div.Tensor: "/",
    aten.div.Scalar: "/",
    aten.mm.default: "@",
    aten.eq.Scalar: "==",
    aten.ne.Scalar: "!=",
}
_METHODS = frozenset(
    (
        *(
            aten.reshape.default,
            aten.expand.default,
            aten.permute.default,
            aten.transpose.int,
            aten.t.default,
        ),
        *(aten.unsqueeze.default, aten.cos.default, aten.sin.default, aten.tanh.default, aten.neg.default),
        *(aten.rsqrt.default, aten.clone.default, aten.masked_fill.Scalar, aten.pow.Tensor_Scalar),
    )
)
# Arguments that only say what is the default.
_SILENT = {"pin_memory": (False, None), "layout": (torch.strided, None)}
_EXCHANGES: dict[str | None, type] = {"tp": Exchange, "cp": Context, "ep": Experts}


def _parameters(launch: Launch) -> Mapping[str, inspect.Parameter]:
    owner = _EXCHANGES[group_of(launch.node)] if is_exchange(launch.node) else kernels
    return inspect.signature(getattr(owner, launch.kernel or "")).parameters


def _taken(launch: Launch) -> dict[str, Any]:
    """An exchange is not told a shape that it can work out, nor parts where there are none."""
    declared = _parameters(launch)
    return {k: v for k, v in launch.arguments.items() if k in declared and (k != "parts" or v)}


class Printer:
    def __init__(self, symbols: Symbols, names: Mapping[Node, str]) -> None:
        self._symbols, self._names = symbols, names

    def call(self, launch: Launch, destinations: Mapping[str, str]) -> str:
        """`destinations` are further keyword arguments, already printed."""
        node = launch.node
        if schema(node) is None:
            raise refusal(node, f"{node.target} is not an operator that generated code can call.")
        if launch.kernel is not None:
            return self._kernel(launch.kernel, launch, destinations)
        namespace, name = schema(node).name.split("::")
        kwargs = {k: v for k, v in node.kwargs.items() if k not in _SILENT or v not in _SILENT[k]}
        args = [self.literal(arg, node) for arg in node.args]
        keywords = [f"{key}={self.literal(value, node)}" for key, value in kwargs.items()]
        on_tensor = bool(node.args) and isinstance(node.args[0], Node)
        if on_tensor and node.target in _INFIX and len(args) == 2 and not kwargs:
            right = f"({args[1]})" if isinstance(node.args[1], Size) else args[1]
            return f"{args[0]} {_INFIX[node.target]} {right}"
        if on_tensor and node.target in _METHODS:
            spread = [args[1][1:-1]] if len(args) == 2 and node.args[1] and args[1][0] == "[" else args[1:]
            return f"{args[0]}.{name}({', '.join([*spread, *keywords])})"
        if node.target is aten._to_copy.default and set(kwargs) - {"device"} == {"dtype"}:
            copy = ", copy=True" if val(node).dtype == val(node.args[0]).dtype else ""
            return f"{args[0]}.to({kwargs['dtype']}{copy})"
        path = f"{namespace}.{name}.{schema(node).overload_name or 'default'}"
        return f"{'' if namespace == 'aten' else 'torch.ops.'}{path}({', '.join([*args, *keywords])})"

    def _kernel(self, name: str, launch: Launch, destinations: Mapping[str, str]) -> str:
        """Leading tensors by position, the rest by name unless the kernel's default says the same."""
        declared = _parameters(launch)
        printed: list[str] = []
        node, by_position = launch.node, True
        for key, value in _taken(launch).items():
            optional = declared[key].default is not inspect.Parameter.empty
            by_position = by_position and isinstance(value, Node) and not optional
            if by_position:
                printed.append(self.literal(value, node))
            elif not optional or value != declared[key].default:
                printed.append(f"{key}={self.literal(value, node)}")
        printed += [f"{key}={text}" for key, text in destinations.items()]
        printed += ["gather=tp.stack"] * bool(launch.arguments.get("vocabulary"))
        printed += ["chunks=cp.chunks"] * (packet(node) in TAKE_CHUNKS)
        owner = group_of(node) if is_exchange(node) else "kernels.te" if launch.in_te else "kernels"
        return f"{owner}.{name}({', '.join(printed)})"

    def sizes(self, launch: Launch) -> list[Size]:
        """The sizes that a call is printed with."""
        given = (launch.node.args, launch.node.kwargs) if launch.kernel is None else _taken(launch)
        return [x for x in leaves(given) if isinstance(x, Size)]

    def literal(self, value: Any, node: Node) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if isinstance(value, Size):
            return self._symbols.source(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.literal(x, node) for x in value)}]"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if type(value) in (type(None), bool, int, float, complex, str):
            return repr(value)
        raise refusal(node, f"{node.target} is given a {type(value).__name__}, which code cannot spell.")

    def type_of(self, node: Node) -> str:
        tensor = val(node)
        if not isinstance(tensor, torch.Tensor):
            return ""
        dims = ", ".join(self.literal(size(n), node) for n in tensor.shape)
        dtype = str(tensor.dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
        return f"{dtype}[{dims}]"
