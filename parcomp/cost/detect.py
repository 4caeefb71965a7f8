"""Describes the machine at hand, for a real run whose plan declares no cluster."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from parcomp.plan.cluster import Cluster, cluster_of
from parcomp.plan.hardware import GPUS, PRESETS

_GIB = 2**30
# What the allocator cannot have: the CUDA context, NCCL's buffers and the libraries' kernels.
_OUTSIDE_GIB = 1.5
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def detect(device: torch.device, gpus_per_node: int) -> Cluster:
    """Memory is this machine's. Rates are the nearest known GPU's, and the network that of its AWS preset."""
    if device.type != "cuda":
        return replace(cluster_of("p4d"), gpus_per_node=gpus_per_node)
    card = torch.cuda.get_device_properties(device)
    return describe(card.name, card.major, card.total_memory, gpus_per_node, _host_bytes())


def describe(name: str, major: int, memory: int, gpus_per_node: int, host_memory: int) -> Cluster:
    """From a card's name, the major number of its compute capability, and bytes of its and the host's RAM."""
    # An H200 that MIG has cut has a smaller card's memory, so the name comes first.
    family = [gpu for gpu in GPUS if gpu.partition("-")[0] in name.upper()]
    family = family or [gpu for gpu in GPUS if gpu.startswith("H" if major >= 9 else "A")]
    gpu = min(family, key=lambda gpu: abs(GPUS[gpu].memory_gib - memory / _GIB))
    preset = next(fields for fields in PRESETS.values() if fields["gpu"] == gpu)
    # Rounded down, so that nodes whose totals differ by a few pages get one description.
    return Cluster(
        **preset,
        gpus_per_node=gpus_per_node,
        memory_gib=max(int(4 * (memory / _GIB - _OUTSIDE_GIB)) / 4, memory / _GIB / 2),
        host_memory_gib=max(host_memory // _GIB, 1),
    )


def _host_bytes() -> int:
    """The machine's RAM, or its container's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _MEMORY_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):  # No such controller, or the word "max".
            continue
    return min(limits)
