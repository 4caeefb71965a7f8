"""All that measuring asks of a GPU in particular: its clock, and its allocator's limit and counters."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from parcomp.errors import ParcompError


@dataclass(frozen=True)
class Usage:
    """The most bytes at any time since `forget_peaks`."""

    allocated: int
    reserved: int  # what the allocator held for them
    retries: int  # how often it met its limit, and waited to give back what it had cached
    pinned: int  # on the host


def choose(kind: str) -> None:
    """Makes "cuda" or "cpu" the kind of device that `join_world` will take."""
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if torch.cuda.is_available():
            raise ParcompError("this process has used a GPU already, so it cannot measure the CPU instead.")
    elif not torch.cuda.is_available():
        raise ParcompError(
            "torch finds no GPU to measure. --device cpu runs on the CPU, which says nothing of any GPU."
        )


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def busy_seconds(work: Callable[[], object], device: torch.device) -> float:
    """On the device's own clock, from when it has finished all earlier work."""
    if device.type != "cuda":
        before = time.perf_counter()
        work()
        return time.perf_counter() - before
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


@contextmanager
def capped(device: torch.device, limit: float) -> Iterator[int | None]:
    """Keeps the allocator within so many bytes, or all that the GPU has, and gives that number."""
    if device.type != "cuda":
        yield None
        return
    total = torch.cuda.get_device_properties(device).total_memory
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)
    try:
        yield int(min(limit, total))
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def release(device: torch.device) -> None:
    """Gives back what the allocator has cached."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def forget_peaks(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)


def usage(device: torch.device) -> Usage | None:
    """A CPU's allocator keeps no count."""
    if device.type != "cuda":
        return None
    stats = torch.cuda.memory_stats(device)
    # Pinned blocks are kept for good, so the present total is the peak.
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    return Usage(
        stats["allocated_bytes.all.peak"],
        stats["reserved_bytes.all.peak"],
        stats["num_alloc_retries"],
        pinned,
    )
