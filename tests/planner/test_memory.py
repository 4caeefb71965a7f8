"""The memory model follows the generated code: its peak is what a real call holds between statements."""

import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import parcomp
from parcomp.cost import allocations
from parcomp.cost.job import Job
from parcomp.cost.memory import resident, track
from parcomp.passes import schedule as scheduling
from parcomp.runtime.pinned import BLOCK
from tests.models import tiny, tokens
from tests.ranks import on_ranks


class Allocations(TorchDispatchMode):
    """The most that was allocated at the start of any line of generated code."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = {x.untyped_storage() for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor}
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if type(x) is torch.Tensor):
            if storage not in given and storage.nbytes() != BLOCK:
                self.live[storage] = storage.nbytes()
        return result

    def trace(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("parcomp_generated"):
            return None
        self.peak = max(self.peak, sum(self.live.values()))
        return self.trace


@pytest.mark.parametrize(
    ("world", "family", "plan"),
    [
        (1, "llama", {"precision": "bf16", "recompute": "none", "offload": "activations"}),
        (2, "llama", {"shard": 2, "recompute": 2, "keep_gathered": 2}),
        (2, "llama", {"tp": 2}),
        pytest.param(2, "llama", {"cp": 2, "cp_attention": "heads"}, marks=pytest.mark.slow),
        pytest.param(
            4, "llama", {"cp": 4, "cp_attention": "gather", "recompute": "full"}, marks=pytest.mark.slow
        ),
        pytest.param(1, "gpt2", {"kernels": "torch"}, marks=pytest.mark.slow),
        pytest.param(1, "gpt2", {}, marks=pytest.mark.slow),
        pytest.param(1, "gemma2", {}, marks=pytest.mark.slow),
        pytest.param(2, "qwen3", {"shard": 2, "recompute": "full", "reduce": "bf16"}, marks=pytest.mark.slow),
    ],
)
@on_ranks()
def test_predicted_peak_is_the_measured_one(world, family, plan):
    batch = tokens(0, rows=4, length=96)
    with mock.patch("parcomp.pipeline.schedule", side_effect=remembering(schedules := [])):
        model = parcomp.compile(tiny(family, layers=4), parcomp.Plan(optimizer_bytes=0, **plan))
        model(**batch).loss.backward()
    model.zero_grad()
    with Allocations() as measured:
        sys.settrace(measured.trace)
        try:
            # Logits that are returned are priced as held, and as taking a gradient.
            roots = [x for x in model(**batch).values() if type(x) is torch.Tensor]
            torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])
        finally:
            sys.settrace(None)

    schedule = schedules[-1]
    job = Job(
        model.plan, parcomp.Cluster(), world, dict(zip(schedule.program.symbols.free(), (4, 96), strict=True))
    )
    # What a kernel needs only while it runs is gone by the next line, and differs between it and its twin.
    allocations._known.clear()
    with mock.patch.object(allocations, "_scratch", return_value=0):
        peak = track(schedule, job).peak
    there_before, _ = resident(schedule.program.storage, model.plan)
    assert peak - there_before["parameters"] - there_before["buffers"] == pytest.approx(
        measured.peak, rel=0.01
    )


def remembering(schedules):
    def schedule(*args):
        schedules.append(scheduling.schedule(*args))
        return schedules[-1]

    return schedule
