"""A pipeline on NCCL ranks matches one process, whichever stream is delayed."""

import pytest

from tests.gpu.races import check_under, delayed, held_back, shards_of
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "plan",
    [
        {"pp": 4},
        {"pp": 2, "shard": 2, "keep_gathered": 0, "interleave": 2, "recompute": "full"},
        {"pp": 2, "tp": 2, "offload": "activations", "offload_horizon": 1},
    ],
    ids=str,
)
@on_ranks(4, pool="gpu_ranks")
def test_training_in_bf16_matches_under_every_delay(plan):
    def delays(trial):
        return held_back(shards_of(trial).relay_stream), *map(delayed, ("gather", "reduce", "compute"))

    check_under(delays, "bf16", layers=4, tied=True, **plan)
