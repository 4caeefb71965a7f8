"""The time of each launch, and of each pass over a segment, on one GPU."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from torch.fx import Node

from parcomp.cost import network
from parcomp.cost.job import Job
from parcomp.cost.network import Stage
from parcomp.cost.work import ATEN_CALL, VIEW_CALL, Kernel, Work, elements
from parcomp.cost.work_fp8 import FP8_WORK
from parcomp.cost.work_fused import fused_work
from parcomp.cost.work_plain import plain_work
from parcomp.ir.exchanges import group_of, is_collective
from parcomp.ir.graph import packet, val
from parcomp.ir.launch import Launch
from parcomp.ir.program import Segment
from parcomp.ir.schedule import Phase
from parcomp.ir.statements import Statement, statements
from parcomp.runtime.shards import DTYPES

# A search prices one graph under many jobs and placements. No value here refers to its key.
_WORK: WeakKeyDictionary[Node, dict[Hashable, Work]] = WeakKeyDictionary()
_PASSES: WeakKeyDictionary[Segment, dict[Hashable, "PassTimes"]] = WeakKeyDictionary()
# For each key, since a training run may see new sizes without end.
_MOST_REMEMBERED = 128
# The exchanges of cp and ep: the collective in each, and the copies that put its chunks in order.
_ON_THE_WIRE = {
    "gather_tokens": "all_gather",
    "scatter_tokens": "reduce_scatter",
    "to_heads": "all_to_all",
    "to_tokens": "all_to_all",
    "sum_shares": "all_reduce",
    **dict.fromkeys(("count_rows", "dispatch", "combine"), "all_to_all"),
}
_COPIES = {"gather_tokens": 1, "scatter_tokens": 1, "to_heads": 2, "to_tokens": 2}
# The host waits for the experts' counts, and the GPU then waits for it: this many launches, until rows leave.
_CATCHING_UP = 3


@dataclass(frozen=True)
class PassTimes:
    """A segment's forward or backward. Entry i of a running total covers the launches before launch i."""

    device_s: tuple[float, ...]  # a running total, without the collectives that have tasks of their own
    host_s: tuple[float, ...]  # a running total
    exchanges: dict[int, Stage]  # those collectives, by their position
    inner: dict[int, tuple[Stage, ...]]  # collectives that a launch waits for inside
    model_flops: float


def launch_seconds(launch: Launch, job: Job) -> float:
    """On the GPU, with nothing else running. A collective's is its time alone on the wire."""
    if is_collective(launch.node):
        return _exchange(launch.node, job).seconds
    return _seconds(work_of(launch, job), job)


def segment_seconds(segment: Segment, phase: Phase, job: Job) -> float:
    """Its computation and its collectives, one after another, or the host's time to issue them if longer."""
    priced = price_pass(segment, phase, job)
    return max(priced.device_s[-1] + sum(x.seconds for x in priced.exchanges.values()), priced.host_s[-1])


def kernel_seconds(kernel: Kernel, job: Job) -> float:
    """A roofline with a rounded corner: arithmetic and memory traffic hide each other, but not wholly."""
    gpu, eager = job.cluster.constants, job.plan.kernels == "torch"
    if kernel.rate == "gemm":
        tflops = gpu.eager_gemm_tflops if eager else gpu.gemm_tflops
    elif kernel.rate == "fp8":
        tflops = gpu.fp8_tflops or gpu.gemm_tflops  # CPU ranks are priced as a GPU that may have none.
    elif kernel.rate == "attention":
        tflops = gpu.eager_attention_tflops if eager else gpu.attention_tflops
    else:
        tflops = gpu.fp32_tflops
    busy = math.hypot(kernel.flops / (tflops * 1e12), kernel.bytes / (gpu.hbm_gb_per_s * 1e9))
    return gpu.kernel_us * 1e-6 + busy


def work_of(launch: Launch, job: Job) -> Work:
    if is_collective(launch.node):
        return _staging(launch.node, job)
    known = _WORK.setdefault(launch.node, {})
    given = tuple(name for name, value in launch.arguments.items() if value is not None)
    chunk_bytes = launch.arguments.get("chunk_bytes")
    key = launch.kernel, given, chunk_bytes, job.cluster.gpu, job.plan.reduce, *job.sizes.items()
    if key not in known:
        _make_room(known)
        fused = FP8_WORK.get(launch.kernel or "", fused_work)
        known[key] = plain_work(launch.node, job) if launch.kernel is None else fused(launch, job)
    return known[key]


def price_pass(segment: Segment, phase: Phase, job: Job) -> PassTimes:
    known, plan = _PASSES.setdefault(segment, {}), job.plan
    groups = [network.group(name, job) for name in ("tp", "cp", "ep")]
    key = phase, job.cluster, plan.reduce, plan.kernels, *groups, *job.sizes.items()
    if key not in known:
        _make_room(known)
        known[key] = _price(segment, phase, job)
    return known[key]


def _make_room(known: dict[Hashable, Work] | dict[Hashable, PassTimes]) -> None:
    if len(known) >= _MOST_REMEMBERED:
        del known[next(iter(known))]


def _price(segment: Segment, phase: Phase, job: Job) -> PassTimes:
    backward = phase is Phase.BACKWARD
    body = statements(segment, phase)
    calls = [statement.launch for statement in body]
    works = [work_of(launch, job) for launch in calls]
    device, host = [_seconds(work, job) for work in works] or [0.0], [work.calls for work in works] or [0.0]
    # Each weight is cut from its flat buffer, and so is its gradient.
    host[0] += 2 * VIEW_CALL * (len(segment.weights) + len(segment.weight_grads) * backward)
    for position, kernel in _stores(segment, body, job) if backward else ():
        device[position] += kernel_seconds(kernel, job)
        host[position] += ATEN_CALL
    needed = (w for x, w in zip(calls, works, strict=True) if not (backward and x.node in segment.placements))
    launch_s = job.cluster.constants.launch_us * 1e-6
    return PassTimes(
        device_s=tuple(itertools.accumulate(device, initial=0.0)),
        host_s=tuple(itertools.accumulate((count * launch_s for count in host), initial=0.0)),
        exchanges={i: _exchange(x.node, job) for i, x in enumerate(calls) if is_collective(x.node)},
        inner={i: _gathers(work, job) for i, work in enumerate(works) if work.gathers},
        model_flops=sum(kernel.model_flops for work in needed for kernel in work.kernels),
    )


def _stores(segment: Segment, body: list[Statement], job: Job) -> Iterator[tuple[int, Kernel]]:
    """The copies and additions of weight gradients that no kernel writes straight into the buffer."""
    in_place = {weight for statement in body for weight in statement.direct.values()}
    positions = {x: position for position, statement in enumerate(body) for x in statement.made}
    for weight, grad in segment.weight_grads.items():
        if weight not in in_place:
            width = val(grad).itemsize + DTYPES[job.plan.reduce].itemsize * (
                1 + (weight in segment.accumulated)
            )
            yield positions.get(grad, 0), Kernel(elements(grad, job) * width)


def _seconds(work: Work, job: Job) -> float:
    waiting = sum(stage.seconds for stage in _gathers(work, job))
    return waiting + sum(kernel_seconds(kernel, job) for kernel in work.kernels)


def _gathers(work: Work, job: Job) -> tuple[Stage, ...]:
    return tuple(network.collective("all_gather", "tp", size, job) for size in work.gathers)


def _exchange(node: Node, job: Job) -> Stage:
    whole = max(job.bytes(val(node)), job.bytes(val(node.args[0])))
    name = packet(node).__name__
    stage = network.collective(_ON_THE_WIRE.get(name, name), group_of(node) or "", whole, job)
    if name == "count_rows":
        return replace(stage, seconds=stage.seconds + _CATCHING_UP * job.cluster.constants.launch_us * 1e-6)
    if name not in _COPIES:
        return stage
    return replace(stage, seconds=stage.seconds + _COPIES[name] * kernel_seconds(Kernel(2 * whole), job))


def _staging(node: Node, job: Job) -> Work:
    """The host issues a copy for each chunk."""
    return Work(calls=1 + 2 * job.number(job.plan.cp) * ATEN_CALL * (packet(node).__name__ in _COPIES))
