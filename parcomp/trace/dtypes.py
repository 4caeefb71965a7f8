"""Makes operators accept weights in the compute dtype beside inputs and buffers that keep their own."""

from collections.abc import Callable
from typing import Any

import torch

from parcomp.torch_private import pytree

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


def call_mixed(compute: torch.dtype, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls an operator whose floating arguments differ in dtype."""
    name = getattr(func, "__name__", "")
    if name in _PRODUCTS:
        return _call_in(compute, func, args, kwargs)
    if name in _NORMS:
        return _call_in(torch.float32, func, args, kwargs).to((*args, *kwargs.values())[0].dtype)
    if name in _LOSSES or name.endswith("_loss"):
        return _call_in(torch.float32, func, args, kwargs)
    if name.strip("_") in _BLENDS and args and args[0].is_floating_point():
        return _call_in(args[0].dtype, func, args, kwargs)
    return func(*args, **kwargs)


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, convert, (args, kwargs))
    return func(*args, **kwargs)
