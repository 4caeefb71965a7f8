"""With the optimizer offloaded, masters and gradients are kept apart from the device's working memory.

On CPU ranks the copies are the same as on a GPU, and only the pinning is missing.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parcomp.runtime.links import HostLink
from parcomp.runtime.sharded import ShardedTensor
from tests.models import ragged, tiny
from tests.oracle import ADAMW, Trial, compare, gradients, no_sync, one_batch, whole
from tests.ranks import on_ranks
from tests.runtime.sharding import shard_flat
from tests.runtime.small import small_pieces, twice
from tests.training.plain_models import Branching, Gpt, Mlp, build, call
from tests.training.watching import collectives

slow = pytest.mark.slow


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_link_moves_and_adds_tensors_that_are_longer_than_its_staging(dtype):
    link, sizes = HostLink(torch.empty(7)), (0, 3, 7, 23)
    for method, to_device, adds in (
        (link.upload, True, False),
        (link.download, False, False),
        (link.add_to_working, True, True),
        (link.add_to_kept, False, True),
    ):
        working, kept = [torch.randn(n).to(dtype) for n in sizes], [torch.randn(n) for n in sizes]
        into, source = (working, kept) if to_device else (kept, working)
        want = [(x.float() * adds + y).to(x.dtype) for x, y in zip(into, source, strict=True)]
        method(into, source)
        assert all(map(torch.equal, into, want))


@on_ranks(2)
@small_pieces()
def test_stock_optimizers_train_it_and_no_collective_touches_what_the_host_keeps():
    model = build(Gpt)
    model.blocks[1].qkv.requires_grad_(False)
    trial = Trial(model, shard=2, offload="optimizer", keep_logits=True)
    trial.train(twice(Gpt), call(Gpt, 2), optimizer=fused_adamw)
    trial.train(call(Gpt, 3))
    with collectives("gather") as gathered, collectives("reduce_scatter") as reduced:
        call(Gpt)(model, trial.rank)
    trained = [p for p in model.parameters() if p.requires_grad]
    kept = {x.local.untyped_storage() for p in trained for x in (p, p.grad)}
    assert not kept & {x.untyped_storage() for x in gathered + reduced}


@pytest.mark.parametrize(("world", "shard"), [(2, 1), pytest.param(4, 2, marks=slow)])
@on_ranks()
def test_replicas_catch_up_after_no_sync(world, shard):
    def deferred(model, rank):
        with no_sync(model):
            return call(Branching, 1, detour=rank == world - 1)(model, rank)

    trial, synced = Trial(build(Branching), shard=shard, offload="optimizer"), call(Branching, detour=False)
    trial.check(deferred, synced)
    trial.check(synced, deferred, deferred, synced, synced)
    trial.zero_grad(set_to_none=False)
    trial.run(synced)
    trial.check_gradients()


@pytest.mark.parametrize("reduce", ["bf16", pytest.param("fp32", marks=slow)])
@on_ranks(2)
@small_pieces()
def test_in_bf16_the_gradients_have_the_bits_of_those_kept_on_the_device(reduce):
    found = []
    for offload in ("none", "optimizer"):
        trial = Trial(build(Mlp), shard=2, offload=offload, precision="bf16", reduce=reduce)
        twice(Mlp)(trial.model, trial.rank)
        found.append(gradients(trial.model))
    compare("gradients", *found, dict.fromkeys(found[0], 0))


@on_ranks(2)
def test_a_tensor_visits_the_device_of_its_group_in_parts():
    want = torch.randn(11, 7)
    (part,) = shard_flat([want], dist.group.WORLD)
    # To torch, "cpu:0" is another device than "cpu".
    tensor = ShardedTensor(part.local, replace(part.ownership, device=torch.device("cpu", 0)))
    with mock.patch("parcomp.runtime.collectives._VISITING_BYTES", 128), collectives("all_reduce") as sent:
        assert torch.equal(whole(tensor), want)
    assert [x.nbytes for x in sent] == [128, 128, 52]
    torch.testing.assert_close(torch.linalg.vector_norm(tensor), want.norm())


def test_a_gradient_that_the_user_holds_is_not_written_again():
    trial = Trial(build(Mlp), offload="optimizer")
    trial.check(call(Mlp))
    held = [p.grad for p in trial.model.parameters()]
    before = [whole(grad) for grad in held]
    trial.check(call(Mlp, 1))
    assert all(torch.equal(whole(grad), old) for grad, old in zip(held, before, strict=True))


@slow
@on_ranks(4)
@small_pieces()
def test_copies_of_weights_are_summed_under_tensor_parallelism():
    trial = Trial(tiny(num_key_value_heads=1), shard=2, tp=2, offload="optimizer")
    trial.check(one_batch(ragged), one_batch(ragged, 1))
    trial.train(one_batch(ragged, 2), one_batch(ragged, 3), optimizer=fused_adamw)
