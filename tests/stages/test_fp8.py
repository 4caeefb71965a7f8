"""Under a pipeline, fp8 rounds where a plain emulation of it does."""

import pytest
import torch

from tests.fp8.test_training import Plain, plain_step
from tests.fp8.yardstick import check_in_fp8, emulated_gradients, in_fp8
from tests.models import tiny, tokens
from tests.oracle import Trial, compare, gradients, one_batch
from tests.ranks import on_ranks


@on_ranks(2)
def test_one_microbatch_gets_the_emulations_gradients():
    """Each microbatch's is rounded to bf16, since a GEMM in fp8 cannot add to its destination."""
    trial = Trial(Plain(), example=(torch.zeros(5, 32),), precision="fp8", pp=2, microbatches=1)
    plain_step(7)(trial.model, trial.rank)
    got, want = gradients(trial.model), emulated_gradients(trial, plain_step(7))
    assert len(in_fp8(trial.model)) == 4
    for name in in_fp8(trial.model):
        compare("gradients", {name: got[name]}, {name: want[name].bfloat16().float()})


@pytest.mark.slow
@pytest.mark.parametrize(("world", "plan"), [(2, {}), (4, {"shard": 2, "keep_gathered": 0})], ids=str)
@on_ranks()
def test_microbatches_are_as_near_fp32_as_the_emulation(world, plan):
    trial = Trial(tiny(), precision="fp8", pp=2, microbatches=2, **plan)
    check_in_fp8(trial, one_batch(tokens, rows=4, length=16))
