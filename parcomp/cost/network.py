"""The time of a collective or a host copy alone, and how much of each link it takes while it runs.

Ranks fill the nodes in order, with world = pp × replicas × shard × tp and tp fastest. All do the same at the
same time, so each has an equal share of its node's NICs and host links, and a group has its ranks' shares.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from parcomp.cost.estimate import Transfer
from parcomp.cost.job import Job
from parcomp.runtime.storage import pipeline_stages

# Of a NIC's line rate. Rings level off at 43.8 of 50 GB/s on p4d, and near 350 of 400 on p5.
_NETWORK_EFFICIENCY = 0.875
# NCCL's own figures (src/graph/tuning.cc): to start a collective, and for its proxy thread on a network hop.
_START_S, _PROXY_S = 8.4e-6, 14e-6
# NCCL sends small buffers by its low-latency protocol, which has shorter steps and less bandwidth (on p4d).
_LL_STEP_S, _LL_STRETCH = 10e-6, 2.5
# NCCL drives fewer channels between fewer GPUs: two reach about 0.77 of what eight do, and four 0.93.
_NARROWING = 0.55


class Load(NamedTuple):
    """The share of the time for which something keeps each of a rank's resources busy."""

    processors: float = 0.0  # the GPU's
    network: float = 0.0
    nvlink: float = 0.0
    to_host: float = 0.0
    from_host: float = 0.0


@dataclass(frozen=True)
class Stage:
    """Something that a task does, at an even pace. Stages of one process group run one at a time."""

    seconds: float  # with nothing else running
    load: Load
    transfer: Transfer | None = None


class Group(NamedTuple):
    ranks: int
    nodes: int


class _Cost(NamedTuple):
    """Seconds in all, and those for which each kind of link is busy."""

    seconds: float
    network: float = 0.0
    nvlink: float = 0.0


def group(name: str, job: Job) -> Group:
    """The most spread of the groups of a name, such as "tp" or "shard", which the others wait for."""
    tp, shard, per_node = job.number(job.plan.tp), job.number(job.plan.shard), job.cluster.gpus_per_node
    cp, ep, width = job.number(job.plan.cp), job.number(job.plan.ep), job.world // job.number(job.plan.pp)
    holding = math.lcm(shard, ep) * tp
    ranks, span = {
        "tp": (tp, tp),
        "cp": (cp, tp * cp),
        "ep": (ep, tp * ep),
        "shard": (shard, tp * shard),
        "replicas": (width // (tp * shard), width),
        "expert shard": (holding // (tp * ep), holding),
        "expert replicas": (width // holding, width),
    }[name]
    if job.world <= per_node or per_node % span == 0:
        return Group(ranks, 1)
    return Group(ranks, min(ranks, max(2, math.ceil(span / per_node))))


def collective(operation: str, name: str, size: int, job: Job, slice_elements: int = 0) -> Stage:
    """Of a whole buffer of `size` bytes. `slice_elements` decides how a hierarchical one is cut."""
    ranks, nodes = found = group(name, job)
    if operation == "all_reduce":
        cost = _all_reduce(found, size, job)
    elif operation == "all_to_all":
        cost = _all_to_all(found, size, job)
    elif name == "shard" and job.plan.collectives == "hierarchical" and _has_levels(found, job):
        cost = _two_levels(found, size, pipeline_stages(slice_elements), job)
    else:
        cost = _ring(found, size, job)
    gpu = job.cluster.constants
    # The NIC's traffic, in both directions, then takes the link that host copies take.
    over_pcie = cost.network * _network_bytes_per_second(job) / _host_link_bytes_per_second(job)
    over_pcie = min(over_pcie, cost.seconds) * gpu.network_shares_host_link
    shares = (busy / cost.seconds for busy in (cost.network, cost.nvlink, over_pcie, over_pcie))
    transfer = Transfer(operation, name, ranks, nodes, size, cost.seconds)
    return Stage(cost.seconds, Load(gpu.overlap_slowdown, *shares), transfer)


def send(size: int, job: Job) -> Stage:
    """To the next place in a pipeline, through this rank's own share of the links."""
    nodes = min(2, _nodes_of_stages(job.number(job.plan.pp), job))
    cost = _stream(Group(2, nodes), size, 1, nodes - 1, job)
    return Stage(cost.seconds, Load(), Transfer("send", "pp", 2, nodes, size, cost.seconds))


def among_stages(size: int, ranks: int, job: Job) -> Stage:
    """The all-reduce of a tied gradient."""
    found = Group(ranks, _nodes_of_stages(ranks, job))
    cost = _all_reduce(found, size, job)
    return Stage(cost.seconds, Load(), Transfer("all_reduce", "pp", *found, size, cost.seconds))


def _nodes_of_stages(ranks: int, job: Job) -> int:
    return min(ranks, -(-job.world // job.cluster.gpus_per_node))


def host_copy(operation: str, size: int, job: Job) -> Stage:
    """An "offload" to the host, or a "reload" from it. A copy engine does it, and no processor."""
    seconds = _START_S + size / host_bytes_per_second(job)
    load = Load(to_host=1.0) if operation == "offload" else Load(from_host=1.0)
    return Stage(seconds, load, Transfer(operation, "host", 1, 1, size, seconds))


def host_bytes_per_second(job: Job) -> float:
    """What one rank gets of the host link, in one direction, while all the ranks of its node copy."""
    return min(_host_link_bytes_per_second(job), host_memory_bytes_per_second(job))


def host_memory_bytes_per_second(job: Job) -> float:
    return job.cluster.constants.host_memory_gb_per_s * 1e9 / min(job.world, job.cluster.gpus_per_node)


def _host_link_bytes_per_second(job: Job) -> float:
    gpu = job.cluster.constants
    return gpu.host_link_gb_per_s * 1e9 / min(gpu.gpus_per_host_link, job.world, job.cluster.gpus_per_node)


def _network_bytes_per_second(job: Job) -> float:
    """One rank's share."""
    return job.cluster.network_gbps * 1e9 / 8 * _NETWORK_EFFICIENCY / job.cluster.gpus_per_node


def _has_levels(found: Group, job: Job) -> bool:
    """Whether the group has the same number of ranks, and more than one, on each of several nodes."""
    return 1 < found.nodes < found.ranks and found.ranks * job.number(job.plan.tp) == (
        found.nodes * job.cluster.gpus_per_node
    )


def _ring(found: Group, size: float, job: Job) -> _Cost:
    """An all-gather or a reduce-scatter. Every step goes at the pace of the ring's slowest link."""
    return _stream(found, size * (found.ranks - 1) / found.ranks, found.ranks - 1, found.nodes - 1, job)


def _stream(found: Group, passing: float, steps: float, hops: float, job: Job) -> _Cost:
    """Bytes that pass through every rank, in so many steps, of which `hops` cross the network."""
    gpu, local = job.cluster.constants, found.ranks / found.nodes
    if found.nodes == 1:
        nvlink = passing / (gpu.nvlink_gb_per_s * 1e9) * (1 - _NARROWING / 8) / (1 - _NARROWING / local)
        return _Cost(_START_S + steps * gpu.nvlink_latency_us * 1e-6 + nvlink, 0.0, nvlink)
    # Rings enter and leave a node at different ranks, so one in `local` of the bytes skips each NVLink.
    nvlink = passing * (1 - 1 / local) / (gpu.nvlink_gb_per_s * 1e9)
    network = passing / (local * _network_bytes_per_second(job))
    fixed, step_s = _START_S + hops * _PROXY_S, gpu.network_latency_us * 1e-6
    simple = steps * step_s + max(network, nvlink)
    low_latency = steps * min(step_s, _LL_STEP_S) + _LL_STRETCH * max(network, nvlink)
    return _Cost(fixed + min(simple, low_latency), network, nvlink)


def _all_reduce(found: Group, size: int, job: Job) -> _Cost:
    """NCCL takes the faster of a ring and a tree, which has fewer steps and moves a little more."""
    ranks, nodes = found
    ring = _stream(found, 2 * size * (ranks - 1) / ranks, 2 * (ranks - 1), 2 * (nodes - 1), job)
    if nodes == 1:
        return ring
    hops = 2 * math.ceil(math.log2(nodes))
    return min(ring, _stream(found, 2 * size, hops * ranks / nodes, hops, job))


def _all_to_all(found: Group, size: int, job: Job) -> _Cost:
    """`size` is what one rank sends, itself included. Each slice goes straight to its rank, in one step.

    So unlike a ring's, all that is for another node leaves through the sender's own share of the NICs.
    """
    ranks, nodes = found
    gpu, local = job.cluster.constants, ranks / nodes
    inside = _stream(Group(max(2, round(local)), 1), size * (local - 1) / ranks, local - 1, 0, job)
    if nodes == 1:
        return inside
    network = size * (ranks - local) / ranks / _network_bytes_per_second(job)
    across = _START_S + _PROXY_S + (nodes - 1) * gpu.network_latency_us * 1e-6 + network
    return _Cost(max(across, inside.seconds), network, inside.nvlink)


def _two_levels(found: Group, size: int, pieces: int, job: Job) -> _Cost:
    """Each piece crosses between same-position ranks while the one before it moves inside the nodes."""
    local = found.ranks // found.nodes
    across = _ring(Group(found.nodes, found.nodes), size / pieces / local, job)
    inside = _ring(Group(local, 1), size / pieces, job)
    seconds = across.seconds + inside.seconds + (pieces - 1) * max(across.seconds, inside.seconds)
    return _Cost(seconds, pieces * across.network, pieces * inside.nvlink)
