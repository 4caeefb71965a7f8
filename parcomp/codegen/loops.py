"""Rolls lines that repeat with rising or falling numbers into loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LONGEST_BODY = 32


@dataclass(frozen=True)
class Index:
    """A unit's or a step's number, which may move with the loop."""

    value: int


@dataclass(frozen=True)
class Turn:
    """One of `count` shared buffers, which may take turns with the loop."""

    value: int
    count: int


Line = tuple[str | Index | Turn, ...]


def roll(lines: Sequence[Line]) -> Iterator[str]:
    start = 0
    while start < len(lines):
        runs = [(period, *_repeats(lines, start, period)) for period in range(1, _LONGEST_BODY + 1)]
        period, count, stride = max(runs, key=lambda run: run[0] * (run[1] - 1))
        if count < 3:
            yield "".join(part if isinstance(part, str) else str(part.value) for part in lines[start])
            start += 1
            continue
        body = lines[start : start + period]
        indices = [part.value for line in body for part in line if isinstance(part, Index)]
        first = max(indices, key=indices.count)
        yield f"for i in range({first}, {first + count * stride}{f', {stride}' * (stride != 1)}):"
        yield from ("    " + "".join(_in_loop(part, first, stride) for part in line) for line in body)
        start += period * count


def _repeats(lines: Sequence[Line], start: int, period: int) -> tuple[int, int]:
    """How often the `period` lines from `start` occur in a row, and by how much their numbers move."""
    body, following = lines[start : start + period], lines[start + period : start + 2 * period]
    pairs = (pair for a, b in zip(body, following, strict=False) for pair in zip(a, b, strict=False))
    stride = next((b.value - a.value for a, b in pairs if isinstance(a, Index) and isinstance(b, Index)), 0)
    count = 1
    while stride and list(lines[start + count * period : start + (count + 1) * period]) == [
        tuple(_moved(part, count * stride) for part in line) for line in body
    ]:
        count += 1
    return count, stride


def _moved(part: str | Index | Turn, distance: int) -> str | Index | Turn:
    if isinstance(part, str):
        return part
    if isinstance(part, Turn):
        return Turn((part.value + distance) % part.count, part.count)
    return Index(part.value + distance)


def _in_loop(part: str | Index | Turn, first: int, stride: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Turn):
        shift = (part.value - first) % part.count
        moving = f"(i + {shift}) % {part.count}" if shift else f"i % {part.count}"
        return moving if stride % part.count else str(part.value)
    offset = part.value - first
    return f"i {'+' if offset > 0 else '-'} {abs(offset)}" if offset else "i"
