"""What a compiled model keeps on one rank: its slices of the weights, and the buffers that layers share."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from parcomp.plan import Plan
from parcomp.runtime.boxes import Box, boxes_of_range, moved
from parcomp.runtime.buffers import DTYPES, MASTER_DTYPE, gradient_buffers, weight_buffers
from parcomp.runtime.copies import Copied
from parcomp.runtime.draws import draw
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.pinned import BlockPool
from parcomp.runtime.sharded import Ownership, ShardedTensor
from parcomp.runtime.storage import Flat, Slot, Storage
from parcomp.runtime.streams import SideStream


class Flats(NamedTuple):
    """A unit's two flat tensors. Either may be empty."""

    trained: torch.Tensor
    frozen: torch.Tensor


class Piece(NamedTuple):
    """A parameter, and the range of this rank's slice that belongs to it."""

    name: str
    parameter: nn.Parameter
    ownership: Ownership
    start: int
    stop: int
    copied: tuple[Copied, ...]


class Shards:
    def __init__(self, storage: Storage, mesh: Mesh, plan: Plan, seed: int | None) -> None:
        compute, reduce = DTYPES[plan.precision], DTYPES[plan.reduce]
        self.storage, self.mesh, self.compute_dtype, self.reduce_dtype = storage, mesh, compute, reduce
        self.plan, self.device = plan, mesh.world.device
        self.draw = partial(draw, seed, mesh.data_rank)
        self.slices = [
            Flats(
                torch.zeros(unit.trained.size // mesh.shard, dtype=MASTER_DTYPE, device=self.device),
                torch.zeros(unit.frozen.size // mesh.shard, dtype=compute, device=self.device),
            )
            for unit in storage.units
        ]
        pairs = list(zip(storage.units, self.slices, strict=True))
        self.trained = [self._cut(unit.trained, flats.trained, True) for unit, flats in pairs]
        frozen = [self._cut(unit.frozen, flats.frozen, False) for unit, flats in pairs]
        self.parameters = {p.name: p.parameter for pieces in self.trained + frozen for p in pieces}

        self.weight_buffers = weight_buffers(storage, plan).allocate(self.device)
        self.gradient_buffers = gradient_buffers(storage, plan).allocate(self.device)
        self.host_blocks = BlockPool(self.device)
        self.side_streams = [SideStream(self.device) for _ in range(4)]
        self.gather_stream, self.reduce_stream, self.tensor_stream, self.host_stream = self.side_streams

        self.syncing = True  # False inside no_sync
        self.unsynced = False  # whether .grad may hold a part that the other replicas have not seen

    def own_slice(self, whole: torch.Tensor) -> torch.Tensor:
        size = whole.numel() // self.mesh.shard
        return whole[self.mesh.shard_rank * size : (self.mesh.shard_rank + 1) * size]

    def _cut(self, flat: Flat, part: torch.Tensor, trained: bool) -> list[Piece]:
        first = self.mesh.shard_rank * part.numel()
        pieces = []
        for slot in flat.slots:
            start, stop = (min(max(end - first, 0), part.numel()) for end in (slot.offset, slot.stop))
            skipped = first + start - slot.offset if stop > start else 0
            ownership, copied = self._own(slot, boxes_of_range(slot.shape, skipped, skipped + stop - start))
            parameter = nn.Parameter(ShardedTensor(part[start:stop], ownership), requires_grad=trained)
            pieces.append(Piece(slot.name, parameter, ownership, start, stop, copied))
        return pieces

    def _own(self, slot: Slot, boxes: tuple[Box, ...]) -> tuple[Ownership, tuple[Copied, ...]]:
        """From boxes of the slot to boxes of the parameter. A slot with copies is alike on all ranks."""
        rank, ranks = self.mesh.tp_rank, range(self.mesh.tp)
        held = list(_in_whole(slot, boxes, rank, ranks))
        copies = tuple(box for box, holders in held if holders[0] != rank)
        ownership = Ownership(slot.whole_shape, tuple(box for box, _ in held), self.mesh.model_group, copies)
        anyone = (x for other in ranks if slot.has_copies for x in _in_whole(slot, boxes, other, ranks))
        return ownership, tuple(Copied(*x) for x in dict.fromkeys(anyone) if len(x[1]) > 1)


def _in_whole(
    slot: Slot, boxes: tuple[Box, ...], rank: int, ranks: range
) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """Where a rank's boxes of a slot lie in the whole parameter, and which ranks hold each."""
    if slot.split is None:
        yield from ((box, tuple(ranks)) for box in boxes)
        return
    at = 0
    for (start, stop), holders in slot.split.cut.runs(rank):
        parts = (moved(box, slot.split.dim, (at, at + stop - start), start) for box in boxes)
        yield from ((part, holders) for part in parts if part)
        at += stop - start
