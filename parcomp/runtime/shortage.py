"""Adds to an out-of-memory error what the plan predicted, what was in use, and what to change."""

import weakref
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import torch

from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size

_LASTING = ("parameters", "optimizer", "buffers")
_MARGIN = 0.95
_OPENING = "parcomp predicted a peak of"


class Predicted(NamedTuple):
    parts: Mapping[str, int]  # at the peak
    where: str


Prediction = Callable[[], Predicted]  # made only once memory has run out


class Used(NamedTuple):
    allocated: int
    reserved: int  # by torch's allocator
    outside: int  # on the same GPU, and not by that allocator


def used_on(device: torch.device) -> Used | None:
    """A CPU's allocator keeps no count."""
    if device.type != "cuda":
        return None
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    return Used(torch.cuda.memory_allocated(device), reserved, max(0, total - free - reserved))


def account(predicted: Predicted, used: Used | None, plan: Plan, live_calls: int) -> str:
    """`live_calls` counts the one that ran out."""
    peak = sum(predicted.parts.values())
    changes = []
    if live_calls > plan.live_calls:
        changes.append(
            f"set live_calls={live_calls}, since so many calls await backward and the plan has room for "
            f"{plan.live_calls} (an output that is kept without detach() keeps its call)"
        )
    if used is not None:
        if (unplanned := used.allocated - peak) > 0:
            changes.append(
                f"free the {spelled_size(unplanned)} or more that the plan does not know of, such as another "
                f"model, kept outputs, or optimizer state beyond optimizer_bytes={plan.optimizer_bytes:g}"
            )
        budget = _MARGIN * min(used.allocated, peak - unplanned)
        if budget > sum(predicted.parts.get(name, 0) for name in _LASTING):
            size = spelled_size(budget).replace(" ", "")
            changes.append(f"set memory={size!r} in the plan, so that it recomputes or offloads more")
    changes.append("use a smaller batch with more accumulation, or a larger shard")
    return _told(predicted, "this call", used, changes)


class Forecast:
    """A model's last training call, for memory that runs out between calls, as in the optimizer's step."""

    latest: ClassVar[Callable[[], "Forecast | None"]] = lambda: None  # weak, so that it keeps no model alive

    def __init__(self, predict: Prediction, plan: Plan, device: torch.device) -> None:
        self._predict, self._plan, self._device = predict, plan, device
        Forecast.latest = weakref.ref(self)

    def account(self) -> str:
        changes = [
            "use an optimizer with fused=True if you do not, since it needs no temporaries",
            f"raise optimizer_bytes={self._plan.optimizer_bytes:g} if its state takes more for a parameter",
            "use a larger shard",
        ]
        if self._plan.offload not in ("optimizer", "all"):
            changes.append("set offload='optimizer'")
        return _told(self._predict(), "the last training call", used_on(self._device), changes)


def explain(error: torch.OutOfMemoryError, account: Callable[[], str]) -> None:
    """The error keeps its type and its first words, by which libraries know it."""
    if _OPENING not in str(error):
        error.args = (f"{error}\n{account()}",)


def _told(predicted: Predicted, call: str, used: Used | None, changes: list[str]) -> str:
    peak = spelled_size(sum(predicted.parts.values()))
    parts = ", ".join(f"{name} {spelled_size(n)}" for name, n in predicted.parts.items() if n)
    lines = [f"{_OPENING} {peak} for {call}, at {predicted.where} ({parts})."]
    if used is not None:
        lines.append(
            f"Tensors held {spelled_size(used.allocated)} when it ran out, of {spelled_size(used.reserved)} "
            f"that torch had reserved. NCCL, CUDA and other processes held {spelled_size(used.outside)}."
        )
    return "\n".join([*lines, f"To make it fit, {'; or '.join(changes)}."])
