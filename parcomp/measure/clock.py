"""Times a piece of work on all ranks at once. The slowest rank's time counts, as it does in a job."""

import functools
import math
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from parcomp.measure.device import busy_seconds
from parcomp.runtime.mesh import World

Work = Callable[[], object]

# The host queues short work behind this many passes over so many bytes: 20 ms on the fastest GPU.
_HEAD_START_PASSES, _HEAD_START_BYTES = 160, 2**28
# CUDA's queue holds about a thousand launches, and the host waits when it is full.
_MOST_QUEUED = 250


class Clock:
    def __init__(self, world: World) -> None:
        self.world, self.device, self.on_gpu = world, world.device, world.device.type == "cuda"
        self._ballast = torch.zeros(_HEAD_START_BYTES // 4 * self.on_gpu, device=self.device)

    def sustained(self, work: Work, block_s: float = 1.0) -> float:
        """The seconds of one call, in two long blocks. One before them takes the card to its power limit."""
        count = self._count(work, block_s if self.on_gpu else block_s / 50)
        return statistics.mean([self._each(work, count) for _ in range(3)][1:])

    def queued(self, work: Work) -> float:
        """The seconds of one short call, issued so far ahead that the host's own time does not show."""
        count = min(self._count(work, 0.03 if self.on_gpu else 0.005), _MOST_QUEUED)
        return statistics.median(self._each(work, count, head_start=True) for _ in range(3))

    def on_host(self, work: Work) -> float:
        """The seconds of one call that no device takes part in."""
        return statistics.median(self._slowest(busy_seconds(work, torch.device("cpu"))) for _ in range(9))

    def _slowest(self, seconds: float) -> float:
        """Every rank gets the same number, so all decide alike. It also lines them up."""
        if self.world.group is None:
            return seconds
        most = torch.tensor(seconds, dtype=torch.float64, device=self.device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX, group=self.world.group)
        return most.item()

    def _count(self, work: Work, block_s: float) -> int:
        self._each(work, 1)  # loads the kernel, or connects the ranks
        return math.ceil(block_s / max(self._each(work, 3, head_start=True), 1e-6))

    def _each(self, work: Work, count: int, head_start: bool = False) -> float:
        for _ in range(_HEAD_START_PASSES * (head_start and self.on_gpu)):
            self._ballast.add_(1)
        if head_start:
            work()  # Ranks that start a collective at different times are in step after it.
        return self._slowest(busy_seconds(functools.partial(_repeat, work, count), self.device)) / count


def _repeat(work: Work, count: int) -> None:
    for _ in range(count):
        work()
