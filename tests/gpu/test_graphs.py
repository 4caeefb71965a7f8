"""Layers as real CUDA graphs, also with each stream held back."""

from unittest import mock

import pytest

from tests.gpu import races
from tests.gpu.races import check_under, delayed, held_back, shards_of
from tests.models import tokens
from tests.ranks import on_ranks
from tests.runtime import test_replays as checks
from tests.runtime.graphs import replaying

pytestmark = pytest.mark.gpu


@on_ranks(1, pool="gpu_ranks")
def test_a_loop_matches():
    checks.check_a_loop(recompute=1)


@on_ranks(1, pool="gpu_ranks")
def test_masks_may_change():
    checks.check_changing_masks()


@on_ranks(1, pool="gpu_ranks")
def test_outputs_and_gradients_are_the_users_own():
    checks.check_what_the_user_holds()


@on_ranks(1, pool="gpu_ranks")
def test_gradients_are_lent():
    checks.check_lent_gradients()


@pytest.mark.parametrize("position", [1, 4], ids=["in forward", "in backward"])
@on_ranks(1, pool="gpu_ranks")
def test_a_call_that_strays_matches(position):
    checks.test_a_call_that_strays_from_its_recording_matches(position)


@on_ranks(1, pool="gpu_ranks")
def test_graphs_change_no_bit():
    checks.check_the_same_bits(precision="bf16")


@on_ranks(2, pool="gpu_ranks")
def test_sharded_training_matches_under_every_delay():
    def delays(trial):
        yield from map(delayed, ("gather", "reduce"))
        yield held_back(shards_of(trial).gather_stream)

    with replaying() as seen, mock.patch.object(races, "ragged", tokens):  # of one size
        check_under(delays, "bf16", layers=4, shard=2, keep_gathered=1)
    assert seen and all(seen)
