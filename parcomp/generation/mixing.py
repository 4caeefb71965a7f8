"""Lets weights in the compute dtype meet tables that keep their own, as they do in a compiled call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parcomp.trace.dtypes import call_mixed


def mixing(model: nn.Module, compute: torch.dtype) -> AbstractContextManager[Any]:
    """It slows every operator down, so it is off where there are only scalars and rotary frequencies."""
    held = (x for module in model.modules() for x in (*module._buffers.items(), *vars(module).items()))
    tables = (x for name, x in held if type(x) is Tensor and x.ndim and not name.endswith("inv_freq"))
    is_needed = compute != torch.float32 and any(x.is_floating_point() and x.dtype != compute for x in tables)
    return _Mixing(compute) if is_needed else nullcontext()


class _Mixing(TorchFunctionMode):
    """The casts of a trace, without its refusals."""

    def __init__(self, compute: torch.dtype) -> None:
        super().__init__()
        self._compute = compute

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kinds = {
            x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()
        }
        return call_mixed(self._compute, func, args, kwargs) if len(kinds) > 1 else func(*args, **kwargs)
