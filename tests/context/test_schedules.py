"""Under any plan, and whatever each data rank calls, all ranks meet in the same collectives."""

import functools
import inspect
import random
from dataclasses import replace

import pytest
import torch

from parcomp import Plan, pipeline
from parcomp.ir.lockstep import check_together
from parcomp.ir.schedule import Action, ScheduleError, check
from parcomp.passes.place import Changes, keys
from parcomp.plan import resolve
from parcomp.trace.signature import Call
from parcomp.tracing import compiling, trace_call
from tests.context.test_plain_modules import attend
from tests.partition.test_plain_modules import Mixers
from tests.training.plain_models import WIDTH, build

CPU = torch.device("cpu")


def mix(x, gains):
    """Long calls need collectives that short ones do not."""
    x = attend(x, gains, is_causal=True) * gains[:, 0]
    return x.cumsum(1) if x.shape[1] > 20 else x


@functools.cache
def derived(tp, cp, method, length, tp_rank):
    model, plan = build(Mixers, mix=mix), Plan(tp=tp, cp=cp, cp_attention=method, shard=1)
    plan = resolve(plan, world=tp * cp, on_gpu=False)
    call = Call.of(inspect.signature(model.forward), (torch.randn(3, length, WIDTH),), {})
    trace, _ = trace_call(model, call, plan, CPU)
    with compiling(CPU):
        storage = pipeline.store(model, trace, plan, tp_rank) if length == 16 else None
        return pipeline.derive(trace, storage or derived(tp, cp, method, 16, tp_rank).storage, plan)


def drawn_job(rng, tp, cp, method):
    """Each data rank has a length and a placement of its own, as its call's sizes would give it."""
    data_size = rng.choice((1, 2, 3))
    shard = rng.choice([n for n in range(1, cp * data_size + 1) if cp * data_size % n == 0])
    fields = {"prefetch": rng.choice((1, 2)), "gradient_buffers": rng.choice((1, 2))}
    fields |= {"keep_gathered": rng.choice((0, 1)), "recompute": rng.choice(("auto", "none", "full", 1))}
    plan = resolve(Plan(tp=tp, cp=cp, shard=shard, **fields), world=tp * cp * data_size, on_gpu=False)
    schedules = []
    for _ in range(data_size):
        length = rng.choice((16, 24))
        programs = [derived(tp, cp, method, length, rank) for rank in range(tp)]
        recipe = tuple(
            Changes(
                frozenset(x for x in keys(step.segment).values() if rng.random() < 0.4 and x[0] != "input")
            )
            for step in programs[0].steps
        )
        schedules += [pipeline.finish(program, plan, recipe) for program in programs] * cp
    return schedules, shard


@pytest.mark.parametrize(
    ("tp", "cp", "method"),
    [
        (1, 2, "heads"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in ((1, 3, "gather"), (2, 2, "heads"), (2, 4, "auto"))
        ),
    ],
)
def test_no_rank_waits_for_ever(tp, cp, method):
    for seed in range(20):
        schedules, shard = drawn_job(random.Random(seed), tp, cp, method)
        assert any(task.action is Action.EXCHANGE for task in schedules[0].tasks)
        check_together(schedules, shard)


def test_ranks_of_a_group_that_differ_are_caught():
    plan, program = resolve(Plan(cp=2), world=2, on_gpu=False), derived(1, 2, "heads", 16, 0)
    usual = pipeline.finish(program, plan)
    for other in (
        pipeline.finish(program, replace(plan, recompute="full")),
        pipeline.finish(derived(1, 2, "heads", 24, 0), plan),
    ):
        with pytest.raises(ScheduleError, match="would wait for ever: rank 0 for its"):
            check_together([usual, other], shard=2)
        check_together([usual, usual, other, other], shard=4)


def test_an_exchange_that_nothing_waits_for_is_caught():
    schedule = pipeline.finish(derived(1, 2, "heads", 16, 0), resolve(Plan(cp=2), world=2, on_gpu=False))
    object.__setattr__(next(task for task in schedule.tasks if task.awaits), "awaits", ())
    with pytest.raises(ScheduleError, match="nothing in its step waits for exchange"):
        check(schedule)
