"""Expert parallelism on NCCL ranks matches one process, whichever stream is delayed."""

import pytest

from tests.experts.test_training import EVERY_EXPERT, check_is_dealt_out
from tests.gpu.races import check_under, delayed, held_back, shards_of
from tests.models import ragged, tiny
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "plan",
    [{"ep": 2, "shard": 4}, {"ep": 4, "shard": 2, "recompute": "full"}, {"ep": 2, "shard": 2, "tp": 2}],
    ids=str,
)
@on_ranks(4, pool="gpu_ranks")
def test_training_in_bf16_matches_under_every_delay(plan):
    def delays(trial):
        return held_back(shards_of(trial).tensor_stream), *map(delayed, ("gather", "reduce", "compute"))

    trial = check_under(delays, "bf16", family="qwen3_moe", config=EVERY_EXPERT, layers=3, **plan)
    check_is_dealt_out(trial.model)


@on_ranks(2, pool="gpu_ranks")
def test_uneven_loads_match_in_fp32():
    trial = Trial(tiny("mixtral"), ep=2, precision="fp32", offload="activations", offload_horizon=1)
    trial.train(one_batch(ragged), one_batch(ragged, 1, length=150))
    check_is_dealt_out(trial.model)
