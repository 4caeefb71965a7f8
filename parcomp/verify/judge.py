"""Decides whether a tensor is near enough to the unmodified model's. The tests are held to the same rules."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

Gradients = Mapping[str, torch.Tensor | None]

TOLERANCE = 1e-4

# A key's bias, or a bias before a batch norm, has a true gradient of zero. What fp32 computes for it is the
# rounding left when large terms cancel, and no two orders of summation agree on that. Where the reference
# gradient is that small beside the whole model's, ours must be as small. The rest are held to TOLERANCE.
ROUNDING = 16 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from the reference, in norm. `fault` says why that fails, if it does."""

    name: str
    fault: str | None
    error: float | None = None
    size: float | None = None
    allowed: float | None = None

    @property
    def share(self) -> float:
        """How much of its allowance the error uses."""
        return self.error / self.allowed if self.error and self.allowed else 0.0


def norm(tensor: torch.Tensor) -> float:
    return tensor.detach().double().norm().item()


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return norm(got.detach().cpu().double() - want.detach().cpu().double())


def measure(
    name: str, got: torch.Tensor | None, want: torch.Tensor | None, allowed: float | None = None
) -> Gap:
    """`got` must be within `allowed` of `want`: by default, TOLERANCE of its size."""
    if got is None or want is None:
        held = "None" if got is None else "a tensor"
        return Gap(name, None if got is want else f"is {held}, unlike the reference")
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return Gap(name, f"is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
    error, size = distance(got, want), norm(want)
    allowed = TOLERANCE * size if allowed is None else allowed
    near = math.isfinite(error) and error <= allowed
    fault = None if near else f"is off by {error:.2e} in {size:.2e}; allowed {allowed:.2e}"
    return Gap(name, fault, error, size, allowed)


def fp32_allowances(want: Gradients) -> dict[str, float]:
    sizes = {name: norm(gradient) for name, gradient in want.items() if gradient is not None}
    noise = ROUNDING * math.hypot(*sizes.values())
    return {name: noise if 0 < size < noise else TOLERANCE * size for name, size in sizes.items()}


def bf16_errors(want: Gradients, yardstick: Gradients) -> dict[str, float]:
    """How far `yardstick`, from the unmodified model with bf16 weights, is from the fp32 `want`."""
    return {
        name: norm(gradient) if (rounded := yardstick.get(name)) is None else distance(rounded, gradient)
        for name, gradient in want.items()
        if gradient is not None
    }


def bf16_allowances(want: Gradients, errors: Mapping[str, float]) -> dict[str, float]:
    sizes = {name: norm(gradient) for name, gradient in want.items() if gradient is not None}
    # One small tensor's error is a noisy sample, so none is held to less than the model's typical error.
    shares = [error / sizes[name] for name, error in errors.items() if error and sizes[name]]
    typical = statistics.median(shares or [0.0])
    return {name: 2 * max(error, typical * sizes[name]) for name, error in errors.items()}


def bf16_fault(gaps: Iterable[Gap], errors: Mapping[str, float], computed_in_bf16: bool = True) -> str | None:
    """What is wrong with the error of all gradients together, beside the unmodified model's `errors`."""
    ours, theirs = math.hypot(*(gap.error or 0.0 for gap in gaps)), math.hypot(*errors.values())
    sizes = f"off by {ours:.2e} in all, and the unmodified model's in bf16 by {theirs:.2e}"
    if not ours < 1.5 * theirs:
        return f"the gradients are {sizes}"
    if computed_in_bf16 and ours <= theirs / 20:
        return f"the gradients are too exact to have been computed in bf16: {sizes}"
    return None
