"""Training with one stream held back, so that a missing wait between streams gives a wrong number.

Nothing is read back until the last step has been queued: a read would drain the streams and hide the race.
"""

import contextlib
import importlib
from unittest import mock

import torch
import torch.distributed as dist

from parcomp.runtime.mesh import join_world
from tests.models import ragged, tiny
from tests.oracle import (
    ADAMW,
    Trial,
    accumulate,
    clip_and_step,
    compare,
    compare_gradients,
    flatten,
    gradients,
    two_live_calls,
    weights,
)
from tests.training.watching import COLLECTIVES, wrapping

GEMMS = ("linear", "linear_input_grad", "linear_weight_grad", "linear_cross_entropy")

# Cycles to wait before and after each call: a collective is held for about 10 ms and a GEMM for about 1 ms,
# so that either side can fall more than a whole layer behind the other. The first two also hold back the
# stream of tensor-parallel collectives.
DELAYS = {
    "gather": ("torch.distributed", COLLECTIVES["gather"], 16_000_000),
    "reduce": ("torch.distributed", COLLECTIVES["reduce_scatter"] + COLLECTIVES["all_reduce"], 16_000_000),
    "compute": ("parcomp.kernels", GEMMS, 2_000_000),
}


def sleep(cycles):
    if torch.cuda.is_available():
        torch.cuda._sleep(cycles)


@contextlib.contextmanager
def delayed(stream):
    """Hold back the stream that is current in each wrapped call."""
    module, names, cycles = DELAYS[stream]
    calls = []

    def slow(function, *args, **kwargs):
        calls.append(function)
        sleep(cycles)
        result = function(*args, **kwargs)
        sleep(cycles)
        return result

    with wrapping(importlib.import_module(module), names, slow):
        yield
    assert calls, f"nothing ran on the {stream} stream, so nothing was delayed"


@contextlib.contextmanager
def held_back(side):
    """Hold back each task of one of a model's side streams, whatever it does."""
    task, keys = side.task, []

    @contextlib.contextmanager
    def late(key):
        keys.append(key)
        with task(key):
            sleep(DELAYS["gather"][2])
            yield

    with mock.patch.object(side, "task", late):
        yield
    assert keys, "nothing ran on the stream, so nothing was delayed"


def shards_of(trial):
    return trial.model.forward._shards


def micro_batches(seed, device):
    """Two for each rank, moved beforehand: a copy from the host would wait for the compute stream."""
    batches = [[ragged(seed + rank), ragged(seed + rank + 7)] for rank in range(dist.get_world_size())]
    return [[{name: x.to(device) for name, x in b.items()} for b in own] for own in batches].__getitem__


def two_steps(seed, device):
    return accumulate(micro_batches(seed, device), defer=True), two_live_calls(
        micro_batches(seed + 20, device)
    )


def train(model, run, steps, delay):
    """Losses and norms from every step, and the clipped gradients and weights that the last one leaves."""
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    seen = []
    with delay:
        for step in steps:
            optimizer.zero_grad()
            seen.append({"step": run(step), "norm": clip_and_step(model, optimizer)})
    return flatten(seen), gradients(model), weights(model)


def check_in_fp32(trial, seed, delay):
    model, oracle = trial.model, trial.oracle
    device = join_world().device
    got = train(model, lambda step: step(model, trial.rank), two_steps(seed, device), delay)
    want = train(
        oracle.model, lambda s: oracle.run(s)[trial.rank], two_steps(seed, "cpu"), contextlib.nullcontext()
    )
    compare("losses and norms", got[0], want[0])
    compare_gradients(got[1], want[1])
    compare("weights", got[2], want[2])
    for name, weight in got[2].items():  # so that rounding does not build up from one delay to the next
        oracle.model.get_parameter(name).data.copy_(weight)


def check_in_bf16(trial, seed, delay):
    """Two runs in bf16 drift apart, so the gradients after an update are judged at the weights it gave."""
    model = trial.model
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    accumulating, live = two_steps(seed, join_world().device)
    with delay:
        optimizer.zero_grad()
        accumulating(model, trial.rank)
        clip_and_step(model, optimizer)
        optimizer.zero_grad()
        live(model, trial.rank)
    trial.check_bf16_gradients(two_steps(seed, "cpu")[1])


def deep_trial(family="llama", layers=6, tied=False, config=None, **plan):
    """Six layers use each weight and gradient buffer three times."""
    return Trial(tiny(family, layers=layers, tie_word_embeddings=tied, **config or {}), **plan)


def check_under(delays, precision, **options):
    """`delays(trial)` gives the contexts to train in, one after the other."""
    trial = deep_trial(precision=precision, **options)
    check = check_in_fp32 if precision == "fp32" else check_in_bf16
    check(trial, 0, contextlib.nullcontext())  # also traces and builds kernels, which would absorb a delay
    for seed, delay in enumerate(delays(trial), start=1):
        try:
            check(trial, 100 * seed, delay)
        except AssertionError as error:
            error.add_note(f"under the test's delay number {seed}")
            raise
    return trial


def check_under_every_delay(shard, precision, **options):
    in_use = {"gather": shard > 1 or "tp" in options, "reduce": dist.get_world_size() > 1, "compute": True}
    check_under(lambda _: map(delayed, filter(in_use.get, DELAYS)), precision, shard=shard, **options)
