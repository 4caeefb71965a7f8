"""Watches a model's torch calls while it is traced: refuses what a graph would silently drop, and makes
operators accept weights in the compute dtype beside inputs and buffers that keep their own.
"""

import random
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from parcomp.torch_private import pytree
from parcomp.trace.origin import FUNCTION_APPLY

# These want one dtype for all their floating arguments. The first kind computes in the compute dtype.
_PRODUCTS = frozenset(
    (
        *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm"),
        *("einsum", "scaled_dot_product_attention", "multi_head_attention_forward", "prelu"),
        *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
        *(f"{kind}{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")),
    )
)
_NORMS = frozenset(("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"))
_LOSSES = frozenset(("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"))

# These want their other arguments in the dtype of the first.
_BLENDS = frozenset(
    (
        *("lerp", "index_put", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"),
        *("masked_scatter", "setitem"),
    )
)

# One that no model would choose, so that a forward that seeds is noticed.
_SEED = 0x7A3F_19C4_5E62_D80B

_REFUSED = {
    torch.Tensor.register_hook: "it puts a hook on a tensor, which the compiled backward would never call",
    torch.Tensor.retain_grad: "it calls retain_grad, and the compiled backward keeps no such gradient",
    torch.Tensor.backward: "it calls backward inside forward",
    torch.autograd.grad: "it calls torch.autograd.grad inside forward",
}


class Refused(Exception):
    """The model did something that cannot be compiled. The traceback says where."""


def _refuse_function(function: type) -> None:
    """torch.export records the inside of an autograd.Function, and forgets its backward."""
    if function.__module__ == "torch.utils.checkpoint":
        raise Refused("it uses reentrant checkpointing. Remove that, and set the plan's recompute.")
    if not function.__module__.startswith("torch._library"):  # a custom operator stays whole
        raise Refused(
            f"it uses {function.__qualname__}, a torch.autograd.Function whose backward a graph cannot "
            "hold. Write it with plain operators, or as a torch.library.custom_op."
        )


def _check_flag(tensor: torch.Tensor, wanted: bool) -> None:
    """Asking an activation for a gradient, as is done for checkpointing, changes no parameter's."""
    if tensor.requires_grad != wanted and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
        raise Refused("it changes requires_grad inside forward. Set that before compile, or use detach().")


def _python_random_state() -> object:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


class Watch(TorchFunctionMode):
    def __init__(self, compute: torch.dtype) -> None:
        super().__init__()
        self._compute = compute
        self._training = torch.is_grad_enabled()
        self._chance = _python_random_state()
        torch.default_generator.manual_seed(_SEED)  # The caller puts the generator back.

    def check(self, values: Iterable[Any]) -> None:
        """Looks at values that the model is about to use or return, and at how it came by them."""
        for tensor in values:
            if isinstance(tensor, torch.Tensor) and isinstance(tensor.grad_fn, BackwardCFunction):
                _refuse_function(tensor.grad_fn._forward_cls)
        # Caught inside its forward, a Function can be blamed on the line that applies it.
        for frame, _ in traceback.walk_stack(None) if self._training and not torch.is_grad_enabled() else ():
            applied_to = frame.f_locals["args"] if frame.f_code is FUNCTION_APPLY else ()
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in applied_to):
                _refuse_function(frame.f_locals["cls"])
        if _python_random_state() != self._chance:
            raise Refused(
                "it draws from Python's or numpy's generator, which a graph would not repeat. Use torch.rand."
            )
        if torch.initial_seed() != _SEED:
            raise Refused("it seeds torch's generator, which a graph would not repeat. Seed before the call.")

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
        if func is torch.Tensor.requires_grad_ or func == torch.Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            _check_flag(args[0], (*args[1:], *kwargs.values(), True)[0])
            return args[0] if func is torch.Tensor.requires_grad_ else None
        if func is F.embedding and kwargs.get("sparse"):
            raise Refused("its embedding has sparse gradients, which cannot be sharded. Set sparse=False.")
        if func is torch.Tensor.cuda:
            return args[0]
        args, kwargs = _on_cpu(func, args, kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.check(tensors)
        if torch.is_inference_mode_enabled():  # which, unlike no_grad, leaves no mark in the graph
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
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
        if name.strip("_") in _BLENDS and args and args[0].is_floating_point():
            return _call_in(args[0].dtype, func, args, kwargs)
        return func(*args, **kwargs)


def _on_cpu(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Whatever device the model names, it is traced on the CPU and runs on the rank's."""
    if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
        args = args[0], "cpu", *args[2:]
    return args, kwargs | {"device": "cpu"} if kwargs.get("device") is not None else kwargs


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, convert, (args, kwargs))
    return func(*args, **kwargs)
