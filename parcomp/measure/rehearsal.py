"""Runs a priced plan as the first rank of its job, on one device, and measures its training step."""

import difflib
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from parcomp import api
from parcomp.cost.detect import detect
from parcomp.errors import ParcompError
from parcomp.measure import batch
from parcomp.measure import device as devices
from parcomp.measure.device import Usage
from parcomp.measure.weights import WeightWire
from parcomp.measure.wire import fake_world, standing_in
from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size
from parcomp.plan.resolution import settled
from parcomp.planner.outcome import Outcome
from parcomp.planner.study import Study
from parcomp.runtime.mesh import join_world
from parcomp.variant import title

# The first builds the kernels and the optimizer's state. The second fills the allocator's cache around it.
WARM_UP = 2
_LEARNING_RATE = 1e-5


class Mismatch(Exception):
    """What `compile` made is not what was priced, which is a fault in parcomp."""


@dataclass(frozen=True)
class Rehearsal:
    device: torch.device
    steps_s: tuple[float, ...]  # none where memory ran out
    usage: Usage | None  # without the stand-in's
    cap: int | None  # of the allocator
    resident: int  # the most RAM that the whole process has held
    is_finite: bool = True  # whether the last step's outputs and updated weights are
    out_of_memory: str | None = None  # where that happened

    @property
    def step_s(self) -> float | None:
        return statistics.median(self.steps_s) if self.steps_s else None


def rehearse(
    study: Study, outcome: Outcome, steps: int, progress: Callable[[str], None] = lambda _: None
) -> Rehearsal:
    """Compiles the study's model in place, so the study is of no use afterwards. The outcome fits.

    Of a pipeline, it is that of the first place.
    """
    study, outcome = _within(study, outcome)
    model, plan = study.model, _as_priced(outcome)
    with fake_world(outcome.job.world):
        device = join_world().device
        _check_host(outcome, device)
        source = study.source(outcome, title(model, outcome.call, outcome.plan), device.type)
        tensors = batch.filled(outcome.call, study.example.call, model, settled(plan.tp), device)
        args, kwargs = study.example.call.with_tensors(study.example.call.tensors)
        wire = WeightWire(model, outcome.placed.program.storage, plan, device)
        seconds: list[float] = []
        doing, failed = "while compiling", None
        with standing_in(wire), devices.capped(device, outcome.placed.budgets[0] + wire.nbytes) as cap:
            try:
                progress(doing)
                api.compile(model, plan, example=kwargs or args, seed=0)
                _check_code(model, source)
                step = _Step(model, plan, outcome.call.with_tensors(tensors))
                devices.release(device)  # Initialising holds whole layers, in fp32.
                for index in range(-WARM_UP, steps):
                    progress(
                        doing := f"in step {index + 1} of {steps}" if index >= 0 else "in a warm-up step"
                    )
                    if index == -1:
                        devices.forget_peaks(device)
                    seconds.append(step.timed(device, is_warm_up=index < 0))
                _check_code(model, source)
            except torch.OutOfMemoryError:
                failed = doing
            usage = devices.usage(device)
        is_finite = failed is not None or step.is_finite()
    if usage and cap:
        usage = replace(usage, allocated=usage.allocated - wire.nbytes, reserved=usage.reserved - wire.nbytes)
        cap -= wire.nbytes
    timed = () if failed else tuple(seconds[WARM_UP:])
    return Rehearsal(device, timed, usage, cap, _resident_bytes(), is_finite, failed)


class _Step:
    def __init__(
        self, model: nn.Module, plan: Plan, arguments: tuple[tuple[object, ...], dict[str, object]]
    ) -> None:
        self._model, self._plan, self._arguments = model, plan, arguments
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)
        self._losses: list[Tensor] = []

    def timed(self, device: torch.device, is_warm_up: bool) -> float:
        """The budget covers `live_calls` even where a step has fewer, so a warm-up makes that many."""
        live, left = self._plan.live_calls, self._plan.accumulate
        left = max(left, live) if is_warm_up else left
        devices.synchronize(device)
        start = time.perf_counter()
        for done in range(0, left, live):
            self._train(min(live, left - done))
        self._optimizer.step()
        self._optimizer.zero_grad()
        devices.synchronize(device)
        return time.perf_counter() - start

    def is_finite(self) -> bool:
        """A gradient that is not finite leaves a weight that is not."""
        weights = (parameter.local for parameter in self._model.parameters())  # type: ignore[attr-defined]
        return all(x.isfinite().all() for x in (*self._losses, *weights))

    def _train(self, calls: int) -> None:
        args, kwargs = self._arguments
        waiting = [batch.roots(self._model(*args, **kwargs)) for _ in range(calls)]
        self._losses = [root.detach() for root in waiting[-1] if root.ndim == 0]
        while waiting:
            roots = waiting.pop()
            torch.autograd.backward(roots, [batch.upstream(root) for root in roots])


def _as_priced(outcome: Outcome) -> Plan:
    """With nothing left for `compile` to detect, and the sizes declared so that it does not round them."""
    call, plan = outcome.call, replace(outcome.plan, cluster=outcome.job.cluster)
    shape = () if call.main is None else call.tensors[call.main].shape
    sizes = {name: n for name, n in zip(("batch", "seq_len"), shape, strict=False) if not getattr(plan, name)}
    return replace(plan, **sizes)  # type: ignore[arg-type]


def _within(study: Study, outcome: Outcome) -> tuple[Study, Outcome]:
    """The planner may leave a call one row of an example's two. Such a call can have a trace of its own."""
    call = study.example.call
    pairs = zip(call.tensors, outcome.call.shapes, strict=True)
    cut = {id(x): x[tuple(map(slice, shape))] for x, shape in pairs}
    if all(cut[id(x)].shape == x.shape for x in call.tensors):
        return study, outcome
    args, kwargs = call.with_tensors([cut[id(x)] for x in call.tensors])
    study = Study.of(study.model, outcome.plan, kwargs or args, study.machine)
    return study, study.price(outcome.plan).at(outcome.place)


def _check_host(outcome: Outcome, device: torch.device) -> None:
    """The system would kill a process that pinned more than there is, without a word."""
    needed, there = outcome.placed.memory.host_peak, detect(device, 1).host_memory_budget
    if needed > there:
        raise ParcompError(
            f"a rank keeps {spelled_size(needed)} on the host, and this machine can give it "
            f"{spelled_size(there)}. Rehearse on another, or set a lower host_memory."
        )


def _check_code(model: nn.Module, priced: str) -> None:
    if (running := str(model.generated_code)) != priced:
        changes = difflib.unified_diff(
            priced.splitlines(), running.splitlines(), "priced", "compiled", n=0, lineterm=""
        )
        raise Mismatch(
            "the compiled program is not the one that was priced, which is a fault in parcomp:\n"
            + "\n".join(list(changes)[:12])
        )


def _resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
