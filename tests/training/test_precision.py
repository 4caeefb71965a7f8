"""bf16 compute is as accurate as the unmodified model in bf16, and leaves masters and buffers in fp32."""

import pytest
import torch

from tests.models import ragged, tiny, tokens
from tests.oracle import ADAMW, Trial, accumulate, clip_and_step, one_batch, weights
from tests.ranks import on_ranks
from tests.training.watching import collectives


@pytest.mark.parametrize(("family", "shard", "recompute"), [("qwen3", 2, "full"), ("gpt2", 1, "none")])
@on_ranks(2)
def test_bf16_gradients_follow_the_updated_masters(family, shard, recompute):
    trial = Trial(tiny(family), shard=shard, recompute=recompute, precision="bf16")
    trial.check_weights()  # not rounded on the way in
    optimizer = torch.optim.AdamW(trial.model.parameters(), **ADAMW, fused=True)
    for seed in range(3):
        trial.check_in_bf16(one_batch(ragged, seed))
        clip_and_step(trial.model, optimizer)
    assert {weight.dtype for weight in weights(trial.model).values()} == {torch.float32}


@on_ranks(2)
def test_rotary_buffer_stays_fp32_for_positions_up_to_8192():
    trial = Trial(tiny(max_position_embeddings=8192), shard=2, precision="bf16")
    positions = torch.arange(8192 - 24, 8192).repeat(3, 1)
    step = accumulate(lambda rank: [tokens(rank, length=24) | {"position_ids": positions}])
    with collectives("gather") as gathered, collectives("reduce_scatter") as reduced:
        step(trial.model, trial.rank)
    assert {tensor.dtype for tensor in gathered} == {torch.bfloat16}
    assert {tensor.dtype for tensor in reduced} == {torch.float32}
    trial.check_in_bf16(step)
    for name, buffer in trial.oracle.model.named_buffers():
        assert buffer.dtype == trial.model.get_buffer(name).dtype == torch.float32
        assert torch.equal(trial.model.get_buffer(name), buffer)
