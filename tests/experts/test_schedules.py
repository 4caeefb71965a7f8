"""Under any plan, whatever their calls and placements, all ranks meet in the same exchanges."""

import functools
import inspect
import random

import pytest
import torch

from parcomp import Plan, pipeline
from parcomp.ir import digests
from parcomp.ir.lockstep import check_together
from parcomp.ir.schedule import Action, ScheduleError
from parcomp.passes.place import Changes, keys
from parcomp.plan import resolve
from parcomp.plan.resolution import divisors
from parcomp.trace.signature import Call
from parcomp.tracing import compiling, trace_call
from tests.models import padded, tiny, tokens

CPU = torch.device("cpu")
CALLS = {
    "plain": tokens(0, length=16),
    "masked": padded(0, "left", length=16),
    "router's loss": tokens(0, length=16) | {"output_router_logits": True},
    "last layer alone": tokens(0, length=16),
}


@functools.cache
def derived(tp, cp, ep, kind, tp_rank):
    model, plan = tiny("qwen3_moe"), resolve(Plan(tp=tp, cp=cp, ep=ep), world=4 * tp, on_gpu=False)
    if kind == "last layer alone":
        model.model.layers[0].mlp.forward = lambda x: x
    call = Call.of(inspect.signature(model.forward), (), CALLS[kind])
    trace, _ = trace_call(model, call, plan, CPU)
    with compiling(CPU):
        storage = pipeline.store(model, trace, plan, tp_rank) if kind == "plain" else None
        return pipeline.derive(trace, storage or derived(tp, cp, ep, "plain", tp_rank).storage, plan)


def drawn_job(rng, tp, cp, ep, kinds):
    ranks = ep * rng.choice((1, 2, 3))
    shard = rng.choice(divisors(ranks))
    fields = {"prefetch": rng.choice((1, 2)), "gradient_buffers": rng.choice((1, 2))}
    fields |= {"keep_gathered": rng.choice((0, 1)), "recompute": rng.choice(("auto", "none", "full", 1))}
    plan = resolve(Plan(tp=tp, cp=cp, ep=ep, shard=shard, **fields), world=tp * ranks, on_gpu=False)
    schedules = []
    for _ in range(ranks // cp):
        kind, share = rng.choice(kinds), rng.random()
        programs = [derived(tp, cp, ep, kind, rank) for rank in range(tp)]
        recipe = tuple(
            Changes(
                frozenset(x for x in keys(s.segment).values() if rng.random() < share and x[0] != "input")
            )
            for s in programs[0].steps
        )
        schedules += [pipeline.finish(program, plan, recipe) for program in programs] * cp
    return schedules, shard


@pytest.mark.parametrize(
    ("tp", "cp", "ep", "kinds"),
    [
        (1, 1, 2, ("plain",)),
        *(
            pytest.param(*x, ("plain", "masked", "router's loss"), marks=pytest.mark.slow)
            for x in ((1, 1, 2), (2, 1, 2), (1, 2, 4))
        ),
    ],
    ids=str,
)
def test_no_rank_waits_for_ever(tp, cp, ep, kinds):
    for seed in range(20):
        schedules, shard = drawn_job(random.Random(seed), tp, cp, ep, kinds)
        assert any(task.action is Action.EXCHANGE for task in schedules[0].tasks)
        check_together(schedules, shard)
        assert len({digests.of_experts(x) for x in schedules}) == 1


def test_a_rank_that_leaves_out_a_layers_experts_is_caught():
    plan = resolve(Plan(ep=2), world=2, on_gpu=False)
    usual, other = (pipeline.finish(derived(1, 1, 2, x, 0), plan) for x in ("plain", "last layer alone"))
    with pytest.raises(ScheduleError, match="would wait for ever: rank 0 for its ep ranks"):
        check_together([usual, other], shard=1)
    check_together([usual, usual, other, other], shard=1)
    assert digests.of_experts(usual) != digests.of_experts(other)
