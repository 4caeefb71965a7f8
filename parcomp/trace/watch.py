"""Watches a model's torch calls while it is traced: refuses what a graph would silently drop, and makes
operators accept weights in the compute dtype beside inputs and buffers that keep their own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from parcomp.torch_private import pytree

# These want one dtype for all their floating arguments. The first kind computes in the compute dtype.
_PRODUCTS = frozenset(
    (
        *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm"),
        *("einsum", "scaled_dot_product_attention", "multi_head_attention_forward", "prelu"),
        *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    )
)
_NORMS = frozenset(("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"))
_LOSSES = frozenset(("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"))

_REFUSED = {
    torch.Tensor.register_hook: "it puts a hook on a tensor, which the compiled backward would never call",
    torch.Tensor.retain_grad: "it calls retain_grad, and the compiled backward keeps no such gradient",
    torch.Tensor.backward: "it calls backward inside forward",
    torch.autograd.grad: "it calls torch.autograd.grad inside forward",
}


class Refused(Exception):
    """The model did something that cannot be compiled. The traceback says where."""


def check_derivative(tensor: torch.Tensor) -> None:
    """torch.export records the inside of an autograd.Function, and forgets its backward."""
    node = tensor.grad_fn
    if isinstance(node, BackwardCFunction):
        function: Any = node._forward_cls  # type: ignore[attr-defined]
        if not function.__module__.startswith("torch._library"):
            raise Refused(
                f"it uses the result of {function.__qualname__}, a torch.autograd.Function whose backward "
                "a graph cannot hold. Write it with plain operators, or as a torch.library.custom_op."
            )


class Watch(TorchFunctionMode):
    def __init__(self, compute: torch.dtype) -> None:
        super().__init__()
        self._compute = compute

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _REFUSED:
            raise Refused(_REFUSED[func] + ".")
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Refused("it assigns to a tensor's .data. Use copy_ on a buffer, or compute a new tensor.")
        if func is torch.Tensor.requires_grad_:
            return args[0]
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for tensor in tensors:
            check_derivative(tensor)
        if len({t.dtype for t in tensors if t.is_floating_point()}) > 1 and self._compute != torch.float32:
            return self._mixed(func, args, kwargs)
        return func(*args, **kwargs)

    def _mixed(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS:
            return _call_in(self._compute, func, args, kwargs)
        if name in _NORMS:
            return _call_in(torch.float32, func, args, kwargs).to((*args, *kwargs.values())[0].dtype)
        if name in _LOSSES or name.endswith("_loss"):
            return _call_in(torch.float32, func, args, kwargs)
        return func(*args, **kwargs)


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, convert, (args, kwargs))
    return func(*args, **kwargs)
