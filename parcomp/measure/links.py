"""Times the host's memory, copies to and from it, and collectives."""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from parcomp.cost import network
from parcomp.measure.clock import Clock
from parcomp.measure.fit import Sample, job_on
from parcomp.plan.budgets import spelled_size
from parcomp.plan.cluster import Cluster
from parcomp.runtime import collectives
from parcomp.runtime.pinned import BLOCK, host_empty

# Of a whole buffer, from where latency decides to where bandwidth does.
_GPU_BYTES, _CPU_BYTES = (2**20, 2**23, 2**25, 2**27, 2**29, 2**31), (2**12, 2**17, 2**21)
# A collective that takes longer than this is the last.
_LONG_S = 0.05


def host_memory(clock: Clock, local: int) -> list[Sample]:
    """The node's `local` ranks share all its cores, whatever number of threads the launcher gave them."""
    size = 2**26 if clock.on_gpu else 2**22
    left, right = torch.ones(size), torch.ones(size)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, min(cores, (os.cpu_count() or 1) // local)))
    try:
        seconds = clock.on_host(lambda: left.add_(right))
    finally:
        torch.set_num_threads(before)

    def predicted(cluster: Cluster) -> float:
        return 3 * 4 * size / network.host_memory_bytes_per_second(job_on(cluster, local))

    return [Sample("an addition in the host's memory", seconds, predicted)]


def host_copies(clock: Clock, local: int, at_once: bool) -> list[Sample]:
    """In the blocks that offload uses: by all of a node's `local` ranks, or by its first alone."""
    size, ranks = 8 * BLOCK if clock.on_gpu else BLOCK // 8, local if at_once else 1
    there = host_empty(size, torch.uint8, clock.device).fill_(1).split(BLOCK)
    here = torch.ones(size, dtype=torch.uint8, device=clock.device).split(BLOCK)
    takes_part = at_once or clock.world.rank % local == 0

    def sample(operation: str, into: tuple[torch.Tensor, ...], sources: tuple[torch.Tensor, ...]) -> Sample:
        def copy() -> None:
            for block, source in zip(into, sources, strict=True) if takes_part else ():
                block.copy_(source, non_blocking=True)

        return Sample(
            f"{operation} of {spelled_size(size)} by {f'{ranks} ranks at once' if at_once else 'one rank'}",
            clock.sustained(copy, 0.1),
            lambda cluster: network.host_copy(operation, size, job_on(cluster, ranks)).seconds,
        )

    return [sample("offload", there, here), sample("reload", here, there)]


def rings(clock: Clock, group: dist.ProcessGroup, where: str) -> list[Sample]:
    """Gathers of bf16 and reductions of fp32, in place, in every rank's `group` of neighbours at once."""
    samples: list[Sample] = []
    for wanted in _GPU_BYTES if clock.on_gpu else _CPU_BYTES:
        size = -(-wanted // (64 * group.size())) * 64 * group.size()
        for operation, dtype in (("all_gather", torch.bfloat16), ("reduce_scatter", torch.float32)):
            whole = torch.randn(size // dtype.itemsize, dtype=dtype, device=clock.device)
            part = whole.chunk(group.size())[group.rank()]
            run: Callable[[], None] = functools.partial(collectives.all_gather, whole, part, group)
            if operation == "reduce_scatter":
                run = functools.partial(collectives.reduce_scatter_mean, part, whole, group)
            predicted = functools.partial(_collective_seconds, operation, size, group.size())
            samples.append(
                Sample(f"{operation} of {spelled_size(size)} {where}", clock.queued(run), predicted)
            )
        if len(samples) > 2 and samples[-1].seconds > _LONG_S:
            break
    return samples


def _collective_seconds(operation: str, size: int, ranks: int, cluster: Cluster) -> float:
    return network.collective(operation, "shard", size, job_on(cluster, ranks)).seconds
