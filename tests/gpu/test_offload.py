"""Offload and recomputation change no gradient, however late the copies run."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

import parcomp
from parcomp.runtime import buffers
from parcomp.runtime.mesh import join_world
from parcomp.runtime.offload import Offload
from parcomp.runtime.pinned import BlockPool
from parcomp.runtime.streams import SideStream
from tests.gpu.races import check_in_fp32, check_under, deep_trial, delayed, held_back, shards_of
from tests.models import tiny, tokens
from tests.oracle import Mismatch, Trial
from tests.ranks import on_ranks
from tests.runtime.small import offloading_everything, small_pieces
from tests.runtime.test_offload import assert_alike, awkward_values
from tests.training.plain_models import Mlp, build, call

pytestmark = pytest.mark.gpu
needs_streams = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has no streams to race")


def every_delay(trial):
    shards = shards_of(trial)
    if shards.plan.offload != "optimizer":
        assert "host.reload(" in trial.model.generated_code
        yield held_back(shards.host_stream)
    if shards.on_host:
        yield from map(held_back, (shards.gather_stream, shards.reduce_stream))
    yield delayed("compute")


@pytest.mark.parametrize(
    ("world", "shard", "tp", "precision", "recompute", "offload", "horizon"),
    [
        (1, 1, 1, "fp32", "none", "activations", 1),
        (1, 1, 1, "bf16", "auto", "activations", 2),
        (1, 1, 1, "fp32", "auto", "optimizer", 2),
        (1, 1, 1, "bf16", "full", "all", 3),
        (2, 2, 1, "fp32", 3, "activations", 3),
        (2, 2, 1, "bf16", "none", "all", 2),
        (2, 1, 1, "fp32", "none", "optimizer", 2),
        (4, 2, 2, "fp32", "auto", "all", 1),
    ],
)
@on_ranks(pool="gpu_ranks")
@small_pieces()
def test_training_matches_under_every_delay(world, shard, tp, precision, recompute, offload, horizon):
    plan = {"shard": shard, "tp": tp, "recompute": recompute, "offload": offload, "offload_horizon": horizon}
    with contextlib.nullcontext() if offload == "optimizer" else offloading_everything():
        check_under(every_delay, precision, layers=6 // tp, tied=horizon == 3, **plan)


@on_ranks(1, pool="gpu_ranks")
@small_pieces()
def test_values_come_back_as_they_left_though_their_memory_is_used_at_once():
    device = join_world().device
    pool, stream, saved = BlockPool(device), SideStream(device), awkward_values(device)
    host = Offload(pool, stream, device)
    with held_back(stream):
        host.offload(0, saved, range(len(saved)))
        host.drop(0)
        for x in awkward_values(device):
            x.untyped_storage().fill_(7)
        host.reload(0)
        host.wait(0)
    assert_alike(saved, awkward_values(device))
    host.close()
    assert {block.is_pinned() for block in pool.free} == {device.type == "cuda"}


@needs_streams
@on_ranks(1, pool="gpu_ranks")
@offloading_everything()
def test_the_delays_expose_a_copy_that_is_not_waited_for():
    # This model saves no indices, whose garbage would stop the device.
    trial = Trial(build(Mlp), precision="fp32", recompute="none", offload="activations")
    trial.check(call(Mlp))
    stream = shards_of(trial).host_stream
    with held_back(stream), mock.patch.object(stream, "wait"), pytest.raises(Mismatch):
        trial.check(call(Mlp, 1))
    torch.cuda.synchronize()


@needs_streams
@on_ranks(1, pool="gpu_ranks")
def test_the_delays_expose_a_host_that_does_not_wait_for_its_gradients():
    trial = deep_trial(precision="fp32", offload="optimizer")
    check_in_fp32(trial, 0, contextlib.nullcontext())
    stream = shards_of(trial).reduce_stream
    with mock.patch.object(stream, "synchronize"), pytest.raises(Mismatch):
        check_in_fp32(trial, 100, held_back(stream))
    torch.cuda.synchronize()


@needs_streams
@on_ranks(1, pool="gpu_ranks")
@offloading_everything()
def test_offloading_activations_never_holds_the_host_and_reuses_its_blocks():
    model = parcomp.compile(tiny(), parcomp.Plan(precision="bf16", offload="activations"))
    batch = {name: x.cuda() for name, x in tokens(0, length=128).items()}
    pool, sizes = model.forward._shards.host_blocks, set()
    try:
        for mode in ("default", "error", "error"):  # The first step also builds kernels.
            torch.cuda.set_sync_debug_mode(mode)
            model(**batch).loss.backward()
            sizes.add(pool.nbytes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(sizes) == 1 and pool.nbytes


@on_ranks(1, pool="gpu_ranks")
@small_pieces()
def test_an_offloaded_optimizer_leaves_only_the_shared_buffers_on_the_device():
    def train():
        model = parcomp.compile(tiny(layers=6), parcomp.Plan(precision="bf16", offload="optimizer"))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(**tokens(0)).loss.backward()
        optimizer.step()
        return model, optimizer

    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    first = train()  # also makes the libraries' workspaces
    before = allocated()
    model, optimizer = train()
    shards = model.forward._shards
    kinds = (buffers.weight_buffers, buffers.gradient_buffers, buffers.staging_buffers)
    shared = sum(kind(shards.storage, shards.plan).nbytes for kind in kinds)
    assert allocated() - before < shared + 2**14  # and the rotary's frequencies and small constants
    for p in model.parameters():
        assert p.is_cpu and p.grad.is_cpu and optimizer.state[p]["exp_avg"].is_cpu
        assert p.local.is_pinned() == p.grad.local.is_pinned() == torch.cuda.is_available()
    del first
