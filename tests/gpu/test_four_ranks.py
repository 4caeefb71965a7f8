"""Four NCCL ranks, fully sharded and as two replicas, match one process whichever stream is delayed."""

import pytest

from tests.gpu.races import check_under_every_delay
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shard", "precision", "recompute", "tied"),
    [(4, "fp32", "full", True), (2, "fp32", "none", False), (2, "bf16", "none", True)],
)
@on_ranks(4, pool="gpu_ranks")
def test_training_matches_under_every_delay(shard, precision, recompute, tied):
    check_under_every_delay(shard, precision, recompute=recompute, tied=tied)
