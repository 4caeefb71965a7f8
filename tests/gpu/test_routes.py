"""Hierarchical collectives, and any number of shared buffers, match one process under every delay."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.gpu.races import (
    DELAYS,
    check_in_fp32,
    check_under,
    check_under_every_delay,
    deep_trial,
    delayed,
    held_back,
    shards_of,
)
from tests.oracle import Mismatch
from tests.ranks import on_ranks
from tests.runtime.small import small_pieces

pytestmark = pytest.mark.gpu

TWO_NODES = {"shard": 4, "nodes": 2, "collectives": "hierarchical"}


def every_delay(trial):
    yield from map(delayed, DELAYS)
    yield from map(held_back, shards_of(trial).route.streams)


@pytest.mark.parametrize(
    ("precision", "plan"),
    [("fp32", {"tied": True}), ("bf16", {"reduce": "bf16", "prefetch": 2, "offload": "optimizer"})],
)
@on_ranks(4, pool="gpu_ranks")
@small_pieces()
def test_hierarchical_training_matches_under_every_delay(precision, plan):
    check_under(every_delay, precision, layers=4, **TWO_NODES, **plan)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has no streams to race")
@on_ranks(4, pool="gpu_ranks")
@small_pieces()
def test_the_delays_expose_a_gather_that_does_not_wait_for_its_node():
    trial = deep_trial(layers=4, precision="fp32", **TWO_NODES)
    check_in_fp32(trial, 0, contextlib.nullcontext())
    stream = shards_of(trial).route.streams[0]

    @contextlib.contextmanager
    def delayed_and_not_waiting():
        with held_back(stream), mock.patch.object(stream, "join"):
            yield
        torch.cuda.synchronize()

    with pytest.raises(Mismatch):
        check_in_fp32(trial, 100, delayed_and_not_waiting())


@pytest.mark.parametrize(
    ("precision", "plan"),
    [
        ("fp32", {"prefetch": 2, "gradient_buffers": 1, "keep_gathered": 0}),
        ("bf16", {"prefetch": 1, "gradient_buffers": 3, "keep_gathered": 2, "tied": True}),
        ("fp32", {"keep_gathered": 6, "recompute": "full"}),
    ],
)
@on_ranks(2, pool="gpu_ranks")
def test_any_number_of_buffers_matches_under_every_delay(precision, plan):
    check_under_every_delay(2, precision, **plan)
