"""A rehearsal's figures beside the cost model's. Times are seconds, and sizes are bytes."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from parcomp.cost.detect import detect
from parcomp.cost.estimate import Timeline
from parcomp.measure.device import name_of
from parcomp.measure.rehearsal import Rehearsal
from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size
from parcomp.plan.cluster import Cluster
from parcomp.plan.hardware import GPUS
from parcomp.planner.outcome import Outcome

_BOUNDLESS = 1e12  # as a rate, in any unit
_ADAMW_BYTES = 8


@dataclass(frozen=True)
class Predicted:
    gpu: str  # that `free_wire_step_s` is for
    peak_bytes: int
    pinned_bytes: int
    host_bytes: int  # also a host optimizer's state, which is not pinned
    free_wire_step_s: float
    step_s: float  # on the plan's cluster, with its wire


@dataclass(frozen=True)
class Measured:
    """What was not measured is None."""

    peak_bytes: int | None
    reserved_bytes: int | None
    cap_bytes: int | None
    allocator_retries: int | None
    pinned_bytes: int | None
    process_bytes: int
    step_s: float | None
    steps_s: tuple[float, ...]


@dataclass(frozen=True)
class Comparison:
    device: str
    world: int
    plan: Plan
    predicted: Predicted
    measured: Measured
    # Predicted over measured, less 1.
    peak_error: float | None
    step_error: float | None
    failure: str | None
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.failure is None, **asdict(self), "plan": self.plan.to_dict()}


def compare(outcome: Outcome, ran: Rehearsal, card: Cluster | None = None) -> Comparison:
    """`card` is the calibration of the GPU at hand, for a plan that was made for another."""
    memory, usage, cluster = outcome.placed.memory, ran.usage, _nearest(outcome.job.cluster, ran.device)
    notes, cluster = _notes(outcome, ran, outcome.job.cluster if card else cluster), card or cluster
    free = on_a_free_wire(outcome, cluster)
    free_s = free.step_s - outcome.plan.accumulate * free.bubble_s  # A rehearsal waits for no other stage.
    pinned = memory.host_peak - memory.host.get("optimizer", 0)
    is_alike = (cluster.gpu == "CPU") == (ran.device.type == "cpu")
    return Comparison(
        device=name_of(ran.device),
        world=outcome.job.world,
        plan=outcome.plan,
        predicted=Predicted(
            cluster.gpu, memory.peak, pinned, memory.host_peak, free_s, outcome.timeline.step_s
        ),
        measured=Measured(
            peak_bytes=usage.allocated if usage else None,
            reserved_bytes=usage.reserved if usage else None,
            cap_bytes=ran.cap,
            allocator_retries=usage.retries if usage else None,
            pinned_bytes=usage.pinned if usage else None,
            process_bytes=ran.resident,
            step_s=ran.step_s,
            steps_s=ran.steps_s,
        ),
        peak_error=memory.peak / usage.allocated - 1 if usage and ran.step_s else None,
        step_error=free_s / ran.step_s - 1 if ran.step_s and is_alike else None,
        failure=_failure(outcome, ran),
        notes=tuple(notes),
    )


def on_a_free_wire(outcome: Outcome, cluster: Cluster) -> Timeline:
    """The outcome's schedule as a rehearsal runs it, on this cluster's GPU.

    Collectives take only the time to start them and slow nothing, and the rank has the host to itself.
    """
    world = outcome.job.world
    free = replace(
        cluster,
        gpus_per_node=world,
        nvlink_gb_per_s=_BOUNDLESS,
        nvlink_latency_us=0,
        overlap_slowdown=0,
        gpus_per_host_link=1,
        host_memory_gb_per_s=cluster.constants.host_memory_gb_per_s * world,
    )
    return outcome.on(free).timeline


def _nearest(planned: Cluster, device: torch.device) -> Cluster:
    """The plan's cluster, unless its GPU is known to be another than the one at hand."""
    if device.type != "cuda" or planned.gpu not in (*GPUS, "CPU"):
        return planned
    here = detect(device, 1)
    return planned if here.gpu == planned.gpu else here


def _failure(outcome: Outcome, ran: Rehearsal) -> str | None:
    if ran.out_of_memory is None:
        return None if ran.is_finite else "a loss or a gradient was not finite, so the times mean nothing."
    text = (
        f"out of memory {ran.out_of_memory}. The predicted peak is {spelled_size(outcome.placed.memory.peak)}"
    )
    if ran.usage is None or ran.cap is None:
        return f"{text}."
    text += (
        f", and {spelled_size(ran.usage.allocated)} were in use "
        f"({spelled_size(ran.usage.reserved)} reserved) of at most {spelled_size(ran.cap)}."
    )
    if outcome.placed.memory.peak > ran.cap:
        return f"{text} This GPU is too small for the plan: rehearse on another, or set a lower memory."
    return f"{text} Set a lower memory, and leave the allocator's expandable_segments on."


def _notes(outcome: Outcome, ran: Rehearsal, cluster: Cluster) -> list[str]:
    notes = []
    if ran.device.type == "cpu":
        notes.append("This ran on a CPU: it shows that the plan runs, and nothing of a GPU's memory or time.")
    elif cluster is not outcome.job.cluster:
        notes.append(
            f"The plan is for the {outcome.job.cluster.gpu}, so its step is compared with the usual rates of "
            f"the {cluster.gpu}. For this card's own, give --cluster a file from `parcomp calibrate`."
        )
    if ran.usage and ran.usage.retries and ran.step_s:
        notes.append(f"At its cap, the allocator freed its cache {ran.usage.retries} times, which is slow.")
    if outcome.plan.optimizer_bytes != _ADAMW_BYTES:
        notes.append(
            f"The prediction is for optimizer_bytes={outcome.plan.optimizer_bytes}, and this ran AdamW, "
            f"which keeps {_ADAMW_BYTES}."
        )
    return notes
