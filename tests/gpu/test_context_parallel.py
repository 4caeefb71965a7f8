"""Context parallelism on NCCL ranks matches one process, whichever stream is delayed."""

import pytest

from tests.context.test_language_models import METHODS, check_is_split
from tests.gpu.races import check_under, delayed, held_back, shards_of
from tests.models import packed, padded, tiny, tokens
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "plan",
    [
        {"cp": 2, "shard": 4},
        {"cp": 4, "shard": 2, "cp_attention": "gather", "recompute": "full"},
        {"cp": 2, "shard": 2, "tp": 2},
    ],
    ids=str,
)
@on_ranks(4, pool="gpu_ranks")
def test_training_in_bf16_matches_under_every_delay(plan):
    def delays(trial):
        return held_back(shards_of(trial).tensor_stream), *map(delayed, ("gather", "reduce", "compute"))

    check_under(delays, "bf16", layers=3, **plan)


@pytest.mark.parametrize("method", METHODS)
@on_ranks(2, pool="gpu_ranks")
def test_each_kernel_of_attention_in_bf16(method):
    trial = Trial(tiny(hidden=256), cp=2, precision="bf16", cp_attention=method)
    for length in (512, 301):  # cuDNN, whose chunks are then a multiple of 128, and flash
        trial.check_in_bf16(one_batch(tokens, length=length))
    trial.check_in_bf16(one_batch(padded, where="left", length=301))
    trial.check_in_bf16(one_batch(packed, length=301))
    check_is_split(trial.model, method)
