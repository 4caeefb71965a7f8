"""Imports Triton where it exists, and decides between a kernel and its twin."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ImportError:  # Triton has no build for macOS or Windows, where only the twins run.
    triton = tl = None

__all__ = [
    "INTERPRETED",
    "has_fp8",
    "hopper_processors",
    "jit",
    "runs_triton",
    "start_triton",
    "tl",
    "triton",
]

# For kernels to branch on: the interpreter runs no PTX.
INTERPRETED = triton and tl.constexpr(triton.knobs.runtime.interpret)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`triton.jit`, or without Triton a decorator that leaves the function as it is."""
    if triton is not None:
        return triton.jit(function, **options)
    return function or (lambda kernel: kernel)


def runs_triton(tensor: torch.Tensor) -> bool:
    """Whether an operator on this tensor launches its Triton kernel, and not its twin."""
    return tensor.is_cuda and triton is not None


@functools.cache
def start_triton(device: torch.device) -> None:
    """Before its first launch, Triton hashes its own 400 MB library. A thread does that beside the trace."""
    if device.type != "cuda" or triton is None:
        return
    with contextlib.suppress(ImportError):  # It only saves time, and Triton may move it.
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, name="parcomp-triton").start()


@functools.cache
def hopper_processors(device: torch.device) -> int:
    """How many multiprocessors a GPU has, or 0 if it is not a Hopper."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major == 9 and torch.version.cuda else 0


def has_fp8(device: torch.device) -> bool:
    """Whether a GPU has fp8 tensor cores."""
    return torch.cuda.get_device_capability(device) >= (8, 9)
