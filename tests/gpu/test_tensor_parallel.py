"""Tensor parallelism on NCCL ranks matches one process, whichever stream is delayed."""

from unittest import mock

import pytest
import torch

from parcomp.runtime.exchange import Exchange
from tests.gpu.races import check_under_every_delay, delayed
from tests.models import padded, ragged, tiny
from tests.oracle import Mismatch, Trial, one_batch
from tests.partition.test_language_models import check_left_padding_changes_no_real_token
from tests.partition.test_plain_modules import check_masks
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "shard", "tp", "precision", "recompute"),
    [("llama", 2, 2, "bf16", "auto"), ("qwen3", 2, 2, "bf16", "full"), ("qwen3", 1, 4, "fp32", "none")],
)
@on_ranks(4, pool="gpu_ranks")
def test_training_matches_under_every_delay(family, shard, tp, precision, recompute):
    check_under_every_delay(
        shard, precision, family=family, layers=3, tp=tp, recompute=recompute, tied=tp == 2
    )


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@on_ranks(4, pool="gpu_ranks")
def test_a_left_padded_batch_in_bf16_with_shared_kv_heads(family):
    Trial(tiny(family), tp=4, precision="bf16").check_in_bf16(one_batch(padded, where="left"))


@on_ranks(2, pool="gpu_ranks")
def test_left_padding_changes_no_real_token():
    check_left_padding_changes_no_real_token()


@on_ranks(4, pool="gpu_ranks")
def test_masks_agree_where_values_are_replicated_and_differ_where_they_are_split():
    check_masks("full")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has no streams to race")
@on_ranks(4, pool="gpu_ranks")
def test_the_delays_expose_a_collective_that_is_not_waited_for():
    trial = Trial(tiny(), tp=4, precision="fp32")
    trial.check(one_batch(ragged))
    with delayed("gather"), mock.patch.object(Exchange, "wait"), pytest.raises(Mismatch):
        trial.check(one_batch(ragged, 1))
    torch.cuda.synchronize()
