"""Traces a segment's forward and backward together, with `make_fx` over PyTorch's autograd."""

from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.hooks import RemovableHandle

from parcomp.errors import TraceError
from parcomp.ir.graph import (
    added_since,
    evaluate,
    is_foreign,
    newest,
    packet,
    placeholders,
    refusal,
    set_origin,
    val,
)
from parcomp.ir.layout import WHOLE, Layout
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Segment
from parcomp.ir.sizes import Symbols
from parcomp.passes.origins import gradient_layout, origins
from parcomp.torch_private import enable_python_dispatcher


def trace_joint(segment: Segment, seeds: list[Node | None], symbols: Symbols) -> GraphModule:
    """A graph from the free sizes, the placeholders and a cotangent for each seed, to the segment's outputs
    and a gradient or None for each placeholder.
    """
    # A backward that cannot be traced, such as one that reads values, is left to run time.
    foreign = [node for node in segment.graph.nodes if _can_be_opaque(node)]
    for opaque in ([], foreign) if foreign else ([],):
        try:
            return _trace(segment, seeds, symbols, opaque)
        except TraceError:
            raise
        except Exception as error:
            failure = error
    reason = f"{type(failure).__name__}: {str(failure).partition(chr(10))[0]}"
    raise refusal(segment.outputs[0], f"its backward cannot be traced: {reason}") from failure


def _can_be_opaque(node: Node) -> bool:
    """Whether this is another library's operator from tensors to a tensor, which can be run again."""
    if not is_foreign(node) or is_random(node):
        return False
    takes_tensors = not node.kwargs and all(isinstance(arg, Node) for arg in node.args)
    return takes_tensors and isinstance(val(node), torch.Tensor)


class _Opaque(torch.autograd.Function):
    """Leaves an operator's backward to run time, where it may read its tensors' values."""

    @staticmethod
    def forward(ctx: Any, operator: Any, *inputs: torch.Tensor) -> Any:
        ctx.operator, ctx.inputs = operator, inputs
        return operator(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = ops.opaque_backward(grads[0], ctx.inputs, wanted, str(ctx.operator))
        return None, *(found[wanted.index(i)] if i in wanted else None for i in range(len(ctx.inputs)))


class _Marks:
    """Hands each node's origin and layout on to the nodes that are traced for it and for its derivative."""

    def __init__(self, segment: Segment) -> None:
        self._tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        self._origins = origins(segment.graph)
        self._last = newest(self._tracer.graph)
        self._current: Node | None = None
        self._hooks: dict[int, RemovableHandle] = {}

    def forward(self, node: Node, value: Any) -> None:
        """Call it as soon as `value` has been traced."""
        self._current = node
        for added in self._flush():
            added.meta.update({key: True for key in ("own_seed", "share_seed") if node.meta.get(key)})
        if isinstance(value, torch.Tensor):
            self._lay_out(value, self._origins[node].get("layout"))
            if value.requires_grad and id(value) not in self._hooks:
                self._hooks[id(value)] = value.register_hook(partial(self._backward, node))

    def _backward(self, node: Node, grad: torch.Tensor | None) -> None:
        """Autograd calls this with a value's whole gradient, just before it runs that value's derivative."""
        if node.op != "placeholder":
            self._flush()
            self._current = node
        if grad is not None and (layout := self._origins[node].get("layout")):
            self._lay_out(grad, gradient_layout(node, layout))

    def close(self) -> None:
        """A hook that stayed would keep the tracer alive, through autograd's graph."""
        self._flush()
        for hook in self._hooks.values():
            hook.remove()

    def _flush(self) -> list[Node]:
        """Marks the nodes that have been traced since the last time."""
        added = added_since(self._tracer.graph, self._last)
        origin = self._origins[self._current] if self._current else {}
        for node in added:
            set_origin(node, origin)
            if packet(node) in (ops.all_gather, ops.all_reduce):
                node.meta["layout"] = WHOLE
        self._last = newest(self._tracer.graph)
        return added

    def _lay_out(self, tensor: torch.Tensor, layout: Layout | None) -> None:
        if layout and (slot := get_proxy_slot(tensor, self._tracer, None)):
            slot.proxy.node.meta.setdefault("layout", layout)


def _trace(segment: Segment, seeds: list[Node | None], symbols: Symbols, opaque: list[Node]) -> GraphModule:
    primals = placeholders(segment.graph)
    sizes = {symbol: dimension.value for symbol, dimension in symbols.free().items()}

    def joint(*flat: Any) -> list[torch.Tensor | None]:
        tensors = flat[len(sizes) :]
        values = dict(zip(primals, tensors, strict=False))
        bound = dict(zip(sizes, flat, strict=False))
        marks = _Marks(segment)
        for node in segment.graph.nodes:
            try:
                if node in opaque:
                    values[node] = _Opaque.apply(node.target, *(values[x] for x in node.args))
                else:
                    evaluate([node], values, bound, torch.device("cpu"))
            except Exception as error:
                raise refusal(node, f"{node.target} fails on it: {error}") from error
            marks.forward(node, values.get(node))
        outputs = [values[x] for x in segment.outputs]
        given = zip(
            (values[seed] for seed in seeds if seed is not None), tensors[len(primals) :], strict=True
        )
        pairs = [(output, cotangent) for output, cotangent in given if output.requires_grad]
        wanted = [x for x in primals if x.meta["needs_grad"]]
        grads: dict[Node, Any] = {}
        if pairs:
            roots, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, [values[x] for x in wanted], cotangents, allow_unused=True)
            grads = dict(zip(wanted, found, strict=True))
        marks.close()
        return [*outputs, *(grads.get(x) for x in primals)]

    def blank(node: Node, requires_grad: bool) -> torch.Tensor:
        return torch.empty(val(node).shape, dtype=val(node).dtype, device="cpu", requires_grad=requires_grad)

    with (
        symbols.mode,
        enable_python_dispatcher(),
        torch.enable_grad(),
        # Attention that was not fused is spelled out, and oneDNN is off: their CPU operators run on no GPU.
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        tensors = [blank(x, x.meta["needs_grad"]) for x in primals]
        tensors += [blank(seed, False) for seed in seeds if seed is not None]
        module: GraphModule = make_fx(joint)(*sizes.values(), *tensors)
    return module
