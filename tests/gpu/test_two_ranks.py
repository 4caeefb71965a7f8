"""One and two NCCL ranks match one process, whichever stream is delayed."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.gpu.races import check_in_fp32, check_under_every_delay, deep_trial, delayed
from tests.oracle import Mismatch
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("world", "shard", "precision", "recompute", "tied"),
    [
        (2, 2, "fp32", "none", False),
        (2, 2, "bf16", "full", True),
        (2, 1, "fp32", 3, True),
        (1, 1, "bf16", "none", False),
    ],
)
@on_ranks(pool="gpu_ranks")
def test_training_matches_under_every_delay(world, shard, precision, recompute, tied):
    check_under_every_delay(shard, precision, recompute=recompute, tied=tied)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has no streams to race")
@on_ranks(2, pool="gpu_ranks")
def test_the_delays_expose_streams_that_do_not_wait():
    trial = deep_trial(shard=2, precision="fp32", recompute="none")
    check_in_fp32(trial, 0, contextlib.nullcontext())

    @contextlib.contextmanager
    def delayed_and_not_waiting():
        with (
            delayed("gather"),
            mock.patch.object(torch.cuda.Stream, "wait_event", lambda stream, event: None),
        ):
            yield
        torch.cuda.synchronize()

    with pytest.raises(Mismatch):
        check_in_fp32(trial, 100, delayed_and_not_waiting())
