"""Under any plan, and whatever each data rank calls, a pipeline's messages and collectives all meet."""

import functools
import inspect
import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from parcomp import Plan, pipeline
from parcomp.ir.lockstep_stages import StagedCall, check_stages
from parcomp.ir.schedule import ScheduleError
from parcomp.passes.place import Changes, keys
from parcomp.passes.stages.cut import stage_of_steps, units_of_stages
from parcomp.passes.stages.microbatches import split_batch
from parcomp.placement.stages import _firsts
from parcomp.plan import resolve
from parcomp.runtime.rounds import Pass, awaiting, rounds
from parcomp.trace.signature import Call
from parcomp.tracing import compiling, trace_call
from tests.training.plain_models import WIDTH, build

CPU = torch.device("cpu")
LAYERS = 6


class Tied(nn.Module):
    """Its first matrix is also its last, and a value skips all the layers."""

    def __init__(self):
        super().__init__()
        self.outer = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x, scalar=True):
        first = x = self.outer(x)
        for layer in self.layers:
            x = x + layer(x).tanh()
        y = self.outer(x * first)
        return y.square().mean() if scalar else y


@functools.cache
def derived(tp, cp, scalar, tp_rank):
    model, plan = build(Tied), resolve(Plan(tp=tp, cp=cp, shard=1), world=tp * cp, on_gpu=False)
    call = Call.of(inspect.signature(model.forward), (torch.randn(3, 16, WIDTH), scalar), {})
    trace, _ = trace_call(model, call, plan, CPU)
    with compiling(CPU):
        storage = (
            pipeline.store(model, trace, plan, tp_rank)
            if scalar
            else derived(tp, cp, True, tp_rank)[1].storage
        )
        batches = split_batch(trace, tp)
        return batches, pipeline.derive(batches.body, storage, plan)


def staged(rng, plan, firsts, scalar, place):
    """For each tensor-parallel rank of one place, under one drawn placement."""
    found, recipe = [], None
    for tp_rank in range(plan.tp):
        batches, program = derived(plan.tp, plan.cp, scalar, tp_rank)
        storage = replace(program.storage, stages=units_of_stages(program, firsts), pp=plan.pp)
        program = replace(program, storage=storage)
        own = (
            x
            for x, stage in zip(program.steps, stage_of_steps(program), strict=True)
            if stage % plan.pp == place
        )
        recipe = recipe or tuple(
            Changes(
                frozenset(x for x in keys(step.segment).values() if rng.random() < 0.4 and x[0] != "input")
            )
            for step in own
        )
        found.append(pipeline.finish_stages(batches, program, plan, place, recipe))
    return found


def drawn_job(rng, tp, cp):
    pp, interleave = rng.choice(((2, 1), (3, 1), (4, 1), (2, 2), (2, 3), (3, 2)))
    data_size = rng.choice((1, 2, 3))
    shard = rng.choice([n for n in range(1, cp * data_size + 1) if cp * data_size % n == 0])
    fields = {"prefetch": rng.choice((1, 2)), "keep_gathered": rng.choice((0, 1, LAYERS))}
    plan = Plan(pp=pp, interleave=interleave, tp=tp, cp=cp, shard=shard, **fields)
    plan = resolve(plan, world=pp * tp * cp * data_size, on_gpu=False)
    firsts = [0, *sorted(rng.sample(range(1, LAYERS + 1), pp * interleave - 1))]
    counts = [rng.randint(1, 9) for _ in range(data_size)]
    # Only ranks that gather for each pass have to agree on their kind of call, and on a number of passes.
    agrees, usual = shard > 1 and plan.keep_gathered < LAYERS, rng.random() < 0.5
    kinds = [usual if agrees else rng.random() < 0.5 for _ in counts]
    calls = [
        StagedCall(x, count, max(counts) if agrees else count)
        for place in range(pp)
        for count, scalar in zip(counts, kinds, strict=True)
        for x in staged(rng, plan, firsts, scalar, place) * cp
    ]
    return calls, plan


@pytest.mark.parametrize(
    ("tp", "cp"), [(1, 1), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((2, 1), (2, 2)))]
)
def test_no_rank_waits_for_ever(tp, cp):
    for seed in range(25):
        check_stages(*drawn_job(random.Random(seed), tp, cp))


def test_ranks_that_differ_are_caught():
    plan, rng = resolve(Plan(pp=2, shard=2, keep_gathered=0), world=4, on_gpu=False), random.Random(0)

    def job(counts, slots, firsts=((0, 3), (0, 3))):
        own = [staged(rng, plan, firsts[place], True, place)[0] for place in range(2)]
        return [StagedCall(own[place], counts[place][i], slots[i]) for place in range(2) for i in range(2)]

    check_stages(job([(2, 3)] * 2, (3, 3)), plan)
    for calls in (job([(2, 3)] * 2, (2, 3)), job([(2, 3), (3, 3)], (3, 3))):
        with pytest.raises(ScheduleError, match="would wait for ever"):
            check_stages(calls, plan)
    first, second, *others = job([(3, 3)] * 2, (3, 3))
    short = first._replace(staged=replace(first.staged, onward=(first.staged.onward[0][:1],)))
    with pytest.raises(ScheduleError, match="for its pp ranks in the results of"):
        check_stages([short, second, *others], plan)


@pytest.mark.parametrize(("pp", "interleave"), [(2, 1), (4, 1), (5, 1), (2, 2), (3, 4), (8, 3)])
def test_every_pass_runs_once_and_few_await_their_backward(pp, interleave):
    for count in (*range(1, 2 * pp + 2), 40):
        order = rounds(pp, interleave, count, True, True)
        expected = itertools.product((False, True), range(count), range(pp * interleave))
        assert sorted(x for passes in order for x in passes if x) == [Pass(*x) for x in expected]
        for place in range(pp):
            waiting = itertools.accumulate(-1 if x[place].backward else 1 for x in order if x[place])
            most = max(sum(counts) for mixes in awaiting(place, pp, interleave, count) for counts in mixes)
            assert max(waiting) == most <= (pp - place if interleave == 1 else (interleave + 1) * pp)
        if count % pp == 0:  # The bubble of Narayanan et al.
            assert len(order) == 2 * (count * interleave + pp - 1)


def test_the_slowest_stage_is_as_fast_as_can_be():
    rng = random.Random(0)
    for _ in range(50):
        seconds = [rng.choice((0, 1, 1, 1, 3, 5)) for _ in range(8)]
        stages = rng.randint(2, 6)

        def slowest(firsts, seconds=seconds):
            return max(sum(seconds[a:b]) for a, b in itertools.pairwise((*firsts, 8)))

        firsts = _firsts(seconds, stages)
        assert firsts == sorted(set(firsts)) and len(firsts) == stages and firsts[-1] < 8
        assert slowest(firsts) == min(
            slowest((0, *x)) for x in itertools.combinations(range(1, 8), stages - 1)
        )
