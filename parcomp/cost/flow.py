"""Runs a DAG of stages through time. Stages that overlap share what they both use."""

from collections.abc import Sequence
from dataclasses import dataclass

from parcomp.cost.network import Load, Stage

_NEVER = float("inf")


@dataclass(frozen=True)
class Run:
    """For each stage."""

    starts: list[float]
    stops: list[float]
    last_awaited: list[int]  # the stage that it waited for longest, or -1


def run(stages: Sequence[Stage], followers: Sequence[Sequence[int]], earliest: Sequence[float]) -> Run:
    """A stage starts once all that it follows have stopped, and not before its `earliest` time."""
    count = len(stages)
    awaited = [0] * count
    for after in followers:
        for index in after:
            awaited[index] += 1
    starts, stops, last_awaited = [0.0] * count, [0.0] * count, [-1] * count
    ready = [index for index in range(count) if not awaited[index]]
    left: dict[int, float] = {}  # of each running stage, in seconds at full pace
    known: dict[tuple[int, ...], list[float]] = {}
    now = 0.0
    while ready or left:
        due, early = _NEVER, []
        for index in ready:
            if earliest[index] <= now:
                starts[index], left[index] = now, stages[index].seconds
            else:
                early.append(index)
                due = min(due, earliest[index])
        ready = early

        if len(left) == 1 and not early:  # Most often one runs alone, at full pace.
            first, seconds = next(iter(left.items()))
            now += max(seconds, 0.0)
        else:
            key = tuple([id(stages[index].load) for index in left])
            if key not in known:
                known[key] = stretches([stages[index].load for index in left])
            first, now = _advance(left, known[key], now, due)
        if first >= 0:
            del left[first]
            stops[first] = now
            for index in followers[first]:
                awaited[index] -= 1
                if not awaited[index]:
                    last_awaited[index] = first
                    ready.append(index)
    return Run(starts, stops, last_awaited)


def _advance(left: dict[int, float], stretched: list[float], now: float, due: float) -> tuple[int, float]:
    """Runs until a stage is done, or until `due`. Returns that stage or -1, and the time."""
    passing, first = due - now, -1
    for (index, seconds), stretch in zip(left.items(), stretched, strict=True):
        if seconds * stretch <= passing:
            passing, first = seconds * stretch, index
    if passing <= 0:
        return first, now
    for index, stretch in zip(left, stretched, strict=True):
        left[index] -= passing / stretch
    return first, due if first < 0 else now + passing


def stretches(loads: Sequence[Load]) -> list[float]:
    """How many times longer each takes while all run: as the most overloaded resource that it needs.

    A collective has its few processors first, so it slows computation, and computation does not slow it.
    """
    totals = [sum(shares) for shares in zip(*loads, strict=True)]
    found = []
    for load in loads:
        links = [total for total, share in zip(totals[1:], load[1:], strict=True) if share]
        found.append(max(1.0, *links) if links else max(1.0, totals[0] * bool(load.processors)))
    return found
