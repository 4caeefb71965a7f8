"""Prints a priced call in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from parcomp.cost.estimate import Estimate
from parcomp.pictures.history import bars, describe, memory_levels, streams
from parcomp.printable import printable


def render(estimate: Estimate, title: str) -> str:
    events = [{"pid": 1} | event for event in _events(estimate, title)]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, allow_nan=False) + "\n"


def _events(estimate: Estimate, title: str) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{printable(title)}, predicted"}}
    tracks = {track: tid for tid, track in enumerate((*streams(estimate), "exposed"), start=1)}
    for track, tid in tracks.items():
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": track}}
        yield {"ph": "M", "tid": tid, "name": "thread_sort_index", "args": {"sort_index": tid}}
    for bar in bars(estimate):
        interval = bar.interval
        notes = {"transfers": [describe(x) for x in interval.transfers], "exposed_s": interval.exposed_s}
        event = _slice(tracks[bar.stream], bar.name, interval.start, interval.stop)
        yield event | {"cat": bar.phase.value, "args": notes if interval.transfers else {}}
        if interval.exposed_s:
            yield _slice(
                tracks["exposed"], f"wait for {bar.name}", interval.stop - interval.exposed_s, interval.stop
            )
    for time, level in memory_levels(estimate):
        yield {"ph": "C", "name": "bytes of", "ts": _nanoseconds(time) / 1000, "args": dict(level)}


def _slice(tid: int, name: str, start: float, stop: float) -> dict[str, Any]:
    # Perfetto counts whole nanoseconds, and drops a slice that runs even one into the next.
    first, last = _nanoseconds(start), _nanoseconds(stop)
    times = {"ts": first / 1000, "dur": max(last - first - 1, 0) / 1000}
    return {"ph": "X", "tid": tid, "name": name} | times


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
