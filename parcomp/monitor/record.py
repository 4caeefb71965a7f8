"""Makes one record of all ranks' readings. docs/monitor.md describes every key."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from parcomp.monitor.calls import Totals
from parcomp.monitor.memory import Allocator
from parcomp.plan.resolution import call_ranks
from parcomp.target import Target

Record = dict[str, Any]


class Reading(NamedTuple):
    """One rank's, for the steps since the last report."""

    host: str
    seconds: float
    waited_s: float
    totals: Totals
    allocator: Allocator | None
    host_peak_bytes: int
    host_available_bytes: int | None
    values: Mapping[str, tuple[float, int]]  # each sum, and of how many


def record_of(readings: Sequence[Reading], step: int, steps: int, target: Target) -> Record:
    ranks, totals, cluster = len(readings), [x.totals for x in readings], target.machine.cluster
    # Ranks with one data_rank share their tokens.
    tokens = sum(x.tokens for x in totals) // call_ranks(target.plan)
    flops = sum(x.flops for x in totals) / ranks

    def rates(seconds: float) -> Record:
        tflops = flops / seconds / 1e12
        return {
            "step_s": seconds / steps,
            "tokens_per_s": tokens / seconds,
            "tokens_per_s_per_gpu": tokens / seconds / ranks,
            "tflops_per_gpu": tflops,
            "mfu": tflops / cluster.constants.peak_tflops,
        }

    waits = [x.waited_s / steps for x in readings]
    slowest = waits.index(min(waits))
    others = waits[:slowest] + waits[slowest + 1 :] or waits
    allocators = [x.allocator for x in readings if x.allocator]
    available = [x.host_available_bytes for x in readings if x.host_available_bytes is not None]
    record = {
        "step": step,
        "tokens_per_step": tokens / steps,
        **rates(max(x.seconds for x in readings)),
        "exposed_comm_s": waits[slowest],
        "peak_bytes": max((x.peak_bytes for x in allocators), default=None),
        "reserved_bytes": max((x.reserved_bytes for x in allocators), default=None),
        "cache_flushes": sum(x.flushes for x in allocators),
        "host_peak_bytes": max(x.host_peak_bytes for x in readings),
        "host_available_bytes": min(available, default=None),
        "slowest_rank": slowest,
        "slowest_host": readings[slowest].host,
        "slowest_by_s": statistics.median(others) - waits[slowest],
        "values": _means(x.values for x in readings),
        "predicted": None,
    }
    if not target.machine.on_gpu and target.plan.cluster is None:
        record["mfu"] = None  # There is no peak to be a share of.
    if seconds := max(x.seconds for x in totals):
        record["predicted"] = {
            "gpu": cluster.gpu,
            **rates(seconds),
            "exposed_comm_s": min(x.exposed_comm_s for x in totals) / steps,
            "peak_bytes": max(x.peak_bytes for x in totals),
            "host_peak_bytes": max(x.host_peak_bytes for x in totals),
        }
    return record


def _means(everyone: Iterable[Mapping[str, tuple[float, int]]]) -> dict[str, float]:
    totals: dict[str, tuple[float, int]] = {}
    for values in everyone:
        for name, (total, count) in values.items():
            before, counted = totals.get(name, (0.0, 0))
            totals[name] = before + total, counted + count
    return {name: total / count for name, (total, count) in totals.items()}
