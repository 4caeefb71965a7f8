"""Saved values come back from the host as they left, in memory that is reused."""

import weakref
from unittest import mock

import pytest
import torch

from parcomp.runtime import pinned
from parcomp.runtime.offload import Offload
from parcomp.runtime.pinned import BlockPool, blocks_for
from parcomp.runtime.streams import SideStream
from tests.oracle import Trial, backward_through
from tests.runtime.small import offloading_everything
from tests.training.plain_models import Mlp, build, call, draw

CPU = torch.device("cpu")


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(pinned, "BLOCK", 2**12)
    return BlockPool(CPU)


def offloaded(pool, saved, entries=None):
    host = Offload(pool, SideStream(CPU), CPU)
    host.offload(0, saved, range(len(saved)) if entries is None else entries)
    host.drop(0)
    return host


def bring_back(host):
    host.reload(0)
    host.wait(0)


def awkward_values(device=CPU):
    torch.manual_seed(0)
    packed = torch.randn(3, 37, 3, 4, 8, device=device).bfloat16()
    wide = torch.randn(1000, device=device)
    return [
        *(x.transpose(1, 2) for x in packed.unbind(2)),
        wide[301:777:3],
        wide.view(torch.int16)[611:],
        torch.randn(5, 1, device=device).expand(2, 5, 900),
        torch.rand(4099, device=device) < 0.5,
        torch.randn(7, dtype=torch.complex128, device=device),
        torch.tensor(3, device=device),
        wide[:0].view(0, 4),
    ]


def assert_alike(got, want):
    for x, y in zip(got, want, strict=True):
        assert (x.dtype, x.shape, x.stride(), x.device) == (y.dtype, y.shape, y.stride(), y.device)
        assert torch.equal(x, y)
        assert x.storage_offset() * x.itemsize % 512 == y.storage_offset() * y.itemsize % 512


def test_values_come_back_with_their_bits_strides_and_alignment(pool):
    saved = awkward_values()
    originals = [weakref.ref(x.untyped_storage()) for x in saved]
    host = offloaded(pool, saved)
    assert all(original() is None for original in originals)
    bring_back(host)
    assert_alike(saved, awkward_values())
    assert len({x.untyped_storage().data_ptr() for x in saved[:3]}) == 1


def test_only_the_bytes_in_use_are_copied_and_those_once(pool):
    packed, large = torch.randn(256, 3, 16), torch.randn(100, 1024)
    offloaded(pool, [*packed.unbind(1), large[7], large[7].expand(50, 1024)])
    assert pool.nbytes == packed.nbytes + large[7].nbytes


def test_other_entries_stay_where_they_are(pool):
    saved = [None, 17, torch.ones(2, device="meta"), torch.randn(3, dtype=torch.cfloat).conj(), torch.ones(2)]
    before = list(saved)
    host = offloaded(pool, saved, range(4))
    assert all(x is y for x, y in zip(saved, before, strict=True))
    bring_back(host)
    assert all(x is y for x, y in zip(saved, before, strict=True))
    assert pool.nbytes == 0


def test_the_pool_holds_what_the_largest_call_needed(pool):
    for size in (3000, 100, 9000, 5000, 8999, 1):
        offloaded(pool, [torch.randn(size)]).close()
    assert pool.nbytes == blocks_for(4 * 9000) * pinned.BLOCK


def test_live_calls_keep_their_own_values_and_a_forgotten_one_gives_its_blocks_back(pool):
    lists = [[torch.full((3000,), float(n))] for n in range(3)]
    hosts = [offloaded(pool, saved) for saved in lists]
    size = pool.nbytes
    del hosts[1]
    offloaded(pool, [torch.randn(3000)])
    assert pool.nbytes == size
    for host, n in zip(hosts, (0, 2), strict=True):
        bring_back(host)
        assert torch.equal(lists[n][0], torch.full((3000,), float(n)))


@offloading_everything()
def test_a_call_gives_its_blocks_back_however_it_ends():
    def two_live_calls(model, rank):
        backward_through([model(*draw(Mlp, seed, rows=3 + seed)) for seed in range(2)])

    trial = Trial(build(Mlp), offload="activations")
    trial.check(two_live_calls)
    model, pool = trial.model, trial.model.forward._shards.host_blocks
    assert len(pool.free) == 2

    output = model(*draw(Mlp, 0))
    assert len(pool.free) == 1
    del output
    assert len(pool.free) == 2

    for method in ("drop", "wait"):
        with (
            mock.patch.object(Offload, method, side_effect=MemoryError),
            pytest.raises(MemoryError) as raised,
        ):
            call(Mlp)(model, 0)
        assert raised.tb and len(pool.free) == 2
    trial.check(two_live_calls)
    assert pool.nbytes == 2 * pinned.BLOCK
