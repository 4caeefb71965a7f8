"""The waits between streams are enough, and needed: shown on simulated streams (see lazy.py)."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.gpu.races import check_under
from tests.oracle import Mismatch, Trial, clip_and_step, compare_gradients, gradients
from tests.ranks import on_ranks
from tests.runtime.lazy import Race, lazy_streams
from tests.runtime.small import offloading_everything, small_pieces
from tests.training.plain_models import Mlp, build, call

TWO_NODES = {"collectives": "hierarchical", "nodes": 2}


def two_steps(model, run, streams):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with streams:
        for seeds in ([0], [1, 2]):
            optimizer.zero_grad()
            for seed in seeds:
                run(call(Mlp, seed))
            clip_and_step(model, optimizer)
    return gradients(model)


def check_lazily(trial):
    trial.adopt_weights()
    trial.check(call(Mlp))  # also traces
    got = two_steps(trial.model, lambda step: step(trial.model, trial.rank), lazy_streams(trial.model))
    compare_gradients(got, two_steps(trial.oracle.model, trial.oracle.run, contextlib.nullcontext()))


def everything_offloaded(**plan):
    return Trial(build(Mlp), offload="all", recompute="none", keep_gathered=0, **plan)


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (4, {**TWO_NODES, "prefetch": 2, "gradient_buffers": 1}),
        (2, {"shard": 1, "offload_horizon": 1}),
        (2, {"shard": 2, "offload_horizon": 3}),
        (1, {}),
    ],
)
@on_ranks()
@small_pieces()
@offloading_everything()
def test_the_waits_are_enough(world, plan):
    trial = everything_offloaded(**plan)
    check_lazily(trial)
    assert "host.reload(" in trial.model.generated_code


@pytest.mark.parametrize(
    ("world", "stream", "method"),
    [
        (1, "host_stream", "wait"),
        (1, "gather_stream", "wait"),
        (1, "gather_stream", "synchronize"),
        (1, "reduce_stream", "wait"),
        (1, "reduce_stream", "synchronize"),
        (4, 0, "join"),
        (4, 1, "wait"),
    ],
)
@on_ranks()
@small_pieces()
@offloading_everything()
def test_a_missing_wait_is_noticed(world, stream, method):
    trial = everything_offloaded(**TWO_NODES if world > 1 else {})
    shards = trial.model.forward._shards
    side = shards.route.streams[stream] if isinstance(stream, int) else getattr(shards, stream)
    with mock.patch.object(side, method), pytest.raises((Race, Mismatch)):
        check_lazily(trial)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        {"shard": 4, "precision": "bf16", "offload": "all", **TWO_NODES},
        {"shard": 4, "precision": "fp32", "offload": "activations", "keep_gathered": 2, **TWO_NODES},
        {"shard": 1, "tp": 2, "precision": "fp32", "offload": "all", "offload_horizon": 3},
    ],
)
@on_ranks(4)
@small_pieces()
@offloading_everything()
def test_a_language_model_trains(plan):
    check_under(lambda trial: [lazy_streams(trial.model)], layers=4, tied=True, **plan)
