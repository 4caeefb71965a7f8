"""Every private torch name that parcomp imports, so that an upgrade breaks one module and one test."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils import _pytree as pytree
from torch.utils._foreach_utils import _foreach_supported_types as clipping_foreach_types
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "PythonPrinter",
    "PythonReferenceAnalysis",
    "active_modes",
    "allocator_settings",
    "are_transforms_active",
    "can_view",
    "clipping_foreach_types",
    "disabled_torch_function",
    "enable_python_dispatcher",
    "fake_rules",
    "has_backend_failed",
    "is_profiling",
    "load_tracer",
    "make_fake_inputs",
    "make_wrapper_subclass",
    "one_channel_options",
    "optimizer_foreach_types",
    "pytree",
    "saving_hook",
    "scaled_mm",
    "set_allocator_settings",
    "shape_config",
    "size_functions",
    "slice_index",
    "sympy_interp",
    "timeout_of",
    "untraced",
    "will_engine_execute",
]

are_transforms_active: Any = torch._C._are_functorch_transforms_active
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
fake_rules: Any = fake_impls.op_implementations_dict
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
set_allocator_settings: Any = torch._C._accelerator_setAllocatorSettings
scaled_mm: Any = torch._scaled_mm
slice_index: Any = fake_impls._compute_slice_index
will_engine_execute: Any = torch._C._will_engine_execute_node


def active_modes() -> list[str]:
    """The class names of the torch function and dispatch modes that are on."""
    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return [type(mode).__name__ for mode in modes]


@contextmanager
def untraced() -> Iterator[None]:
    """Calls on real tensors run as they are, also while a model is being traced."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch._C.DisableTorchFunction(), modes:
        yield


def can_view(x: torch.Tensor, shape: Any) -> bool:
    with shape_config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        return fake_impls._compute_stride(x.shape, x.stride(), shape, size_oblivious=True) is not None


def allocator_settings() -> str:
    """Empty on torch 2.11, which cannot say."""
    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def has_backend_failed(group: Any, device: torch.device) -> bool:
    """Whether NCCL's watchdog has seen an error in a group, a minute after which it aborts the process."""
    if device.type != "cuda" or not isinstance(backend := group._get_backend(device), dist.ProcessGroupNCCL):
        return False
    return backend.get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS


def one_channel_options(timeout: timedelta) -> Any:
    """For an NCCL group that carries little: each channel has megabytes of buffers."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = 1
    options._timeout = timeout  # or torch warns that it differs from the group's
    return options


def saving_hook() -> Any:
    """The pack function of the innermost `saved_tensors_hooks`, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def timeout_of(group: Any) -> timedelta | None:
    """None for a back end other than NCCL and gloo."""
    backends = (group._get_backend(device) for device in group._device_types)
    return min((x.options._timeout for x in backends if x.name() in ("nccl", "gloo")), default=None)


def is_profiling() -> bool:
    """The first is set by Python's profilers for all threads, the second by any profiler for its own."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


def load_tracer() -> None:
    """torch.export imports this at its first call, which takes seconds and patches some of torch."""
    import torch.export._trace  # noqa: F401


def make_fake_inputs(*args: Any) -> Any:
    from torch._export.non_strict_utils import make_fake_inputs

    return make_fake_inputs(*args)
