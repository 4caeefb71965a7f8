"""Counts a model's training calls, and prices the very schedules that they ran."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from parcomp.executables import Run
from parcomp.planner.outcome import tokens_in
from parcomp.trace.signature import Call

# Pricing takes the host milliseconds, and with padded batches every call has sizes of its own.
_MOST_PRICED = 8
_MOST_KEPT = 64


class Totals(NamedTuple):
    """What the cost model says of one rank's calls in some steps."""

    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    exposed_comm_s: float = 0.0
    peak_bytes: int = 0
    host_peak_bytes: int = 0


class _Price(NamedTuple):
    flops: float
    call_s: float
    exposed_comm_s: float
    optimizer_s: float
    peak_bytes: int
    host_peak_bytes: int


class Calls:
    def __init__(self) -> None:
        self._runs: Counter[Run] = Counter()
        self._tokens = 0
        self._price = functools.lru_cache(_MOST_KEPT)(_price)

    def watch(self, call: Call, run: Run, outputs: Sequence[Tensor]) -> None:
        """A call counts once its backward has run, so evaluation never does."""
        node = next((x.grad_fn for x in outputs if x.grad_fn is not None), None)
        if node is not None:
            node.register_hook(functools.partial(self._count, run, tokens_in(call)))

    def _count(self, run: Run, tokens: int, *gradients: object) -> None:
        self._runs[run] += 1
        self._tokens += tokens

    def take(self, steps: int) -> Totals:
        """Of the calls since the last time, which made up so many steps."""
        runs, tokens, self._runs, self._tokens = self._runs, self._tokens, Counter(), 0
        if not runs:
            return Totals()
        accumulate = max(1, round(runs.total() / steps))
        priced = [(self._price(run, accumulate), count) for run, count in _representatives(runs).items()]
        return Totals(
            tokens=tokens,
            flops=sum(x.flops * n for x, n in priced),
            seconds=sum(x.call_s * n for x, n in priced) + steps * max(x.optimizer_s for x, _ in priced),
            exposed_comm_s=sum(x.exposed_comm_s * n for x, n in priced),
            peak_bytes=max(x.peak_bytes for x, _ in priced),
            host_peak_bytes=max(x.host_peak_bytes for x, _ in priced),
        )


def _representatives(runs: Counter[Run]) -> dict[Run, float]:
    """Of too many, the middle one of each equal share by size stands for that share."""
    if len(runs) <= _MOST_PRICED:
        return dict(runs)
    ordered = sorted(runs.elements(), key=lambda run: math.prod(run.sizes))
    share = len(ordered) / _MOST_PRICED
    middles = Counter(ordered[int((index + 0.5) * share)] for index in range(_MOST_PRICED))
    # The largest is priced for its memory.
    return {ordered[-1]: 0.0} | {run: count * share for run, count in middles.items()}


def _price(run: Run, accumulate: int) -> _Price:
    estimate = run.executables.estimate(run, accumulate)
    timeline, memory = estimate.timeline, estimate.memory
    return _Price(
        timeline.model_flops,
        timeline.call_s,
        timeline.exposed_comm_s / accumulate,
        timeline.optimizer_s,
        memory.peak,
        memory.host_peak,
    )
