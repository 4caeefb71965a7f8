"""Reads the counters of the GPU's allocator and of the system. None of it waits for the GPU."""

import re
import resource
import sys
from pathlib import Path
from typing import NamedTuple

import torch


class Allocator(NamedTuple):
    peak_bytes: int
    reserved_bytes: int  # the most that it held
    flushes: int  # how often it met its limit, and waited for the GPU to give back its cache


def allocator(device: torch.device) -> Allocator | None:
    """A CPU's keeps no count."""
    if device.type != "cuda":
        return None
    stats = torch.cuda.memory_stats(device)
    names = "allocated_bytes.all.peak", "reserved_bytes.all.peak", "num_alloc_retries"
    return Allocator(*(stats.get(name, 0) for name in names))


def host_peak() -> int:
    """This process's resident memory at its highest. Linux's `getrusage` can give the launcher's instead."""
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        proc_bytes("/proc/self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    )


def host_available() -> int | None:
    """What this node could still give, where the system says."""
    return proc_bytes("/proc/meminfo", "MemAvailable")


def proc_bytes(path: str, name: str) -> int | None:
    """A size in one of Linux's files under /proc, or None where there is no such file or line."""
    try:
        found = re.search(rf"^{name}:\s*(\d+) kB", Path(path).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None
