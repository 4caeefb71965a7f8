"""The stand-in wire fills what a collective would, with the values that a real rank might see."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parcomp.errors import ParcompError
from parcomp.measure.weights import WeightWire
from parcomp.measure.wire import Wire, fake_world, repeat_start, standing_in
from parcomp.plan import Plan
from parcomp.runtime import collectives
from parcomp.runtime.storage import Flat, Slot, Storage, Unit

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("offset", "size", "period"), [(0, 64, 8), (8, 61, 8), (3, 64, 8), (0, 10, 3), (0, 9, 8)]
)
def test_a_start_is_repeated_whatever_its_alignment(dtype, offset, size, period):
    flat = torch.arange(offset + size).to(dtype)[offset:]
    expected = flat[torch.arange(size) % period]
    repeat_start(flat, period)
    assert torch.equal(flat, expected)


def test_collectives_fill_their_results_and_are_put_back_afterwards():
    real = dist.all_gather_into_tensor
    with fake_world(4), standing_in(Wire()):
        whole, part = torch.full((8,), torch.nan), torch.full((2,), torch.nan)
        collectives.all_gather(whole, torch.tensor([1.0, 2.0]), dist.group.WORLD)
        collectives.reduce_scatter_mean(part, whole, dist.group.WORLD)
        with pytest.raises(ParcompError, match="belongs to a job"), fake_world(2):
            pass
    assert (whole.tolist(), part.tolist()) == ([1, 2] * 4, [1, 2])
    assert dist.all_gather_into_tensor is real and not dist.is_initialized()


def test_a_shared_buffer_is_written_again_only_for_a_layer_of_another_size():
    model = nn.ModuleList([nn.Linear(64, 63), nn.Linear(64, 127)])
    units = [
        Unit(
            str(i),
            Flat((Slot(f"{i}.weight", (n, 64), 0), Slot(f"{i}.bias", (n,), 64 * n)), size),
            Flat(),
            True,
        )
        for i, (n, size) in enumerate([(63, 4096), (127, 8256)])
    ]
    plan = replace(Plan(), shard=4, precision="fp32")
    wire, buffer = WeightWire(model, Storage(tuple(units)), plan, CPU), torch.full((8256,), torch.nan)

    def gather(index):
        whole, part = buffer[: units[index].trained.size], torch.randn(units[index].trained.size // 4)
        before = whole.clone()
        wire.all_gather(whole, part, group=dist.group.WORLD)
        bias = units[index].trained.slots[1]
        assert torch.equal(whole[bias.offset : bias.stop], model[index].bias)
        matrix = whole[: bias.offset].view(-1, 64)
        assert len(matrix.unique(dim=0)) == len(matrix) and matrix.std() == pytest.approx(1, rel=0.2)
        return not torch.equal(whole, before)

    torch.manual_seed(0)
    with fake_world(4):
        assert [gather(index) for index in (0, 0, 1, 1, 0)] == [True, False, True, False, True]
