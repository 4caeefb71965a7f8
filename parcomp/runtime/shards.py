"""What a compiled model keeps on one rank: its slices of the weights, and the buffers that layers share."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.plan import Plan
from parcomp.runtime import watchdog
from parcomp.runtime.boxes import Box, boxes_of_range, moved
from parcomp.runtime.buffers import (
    DTYPES,
    MASTER_DTYPE,
    gradient_buffers,
    layers_in_turn,
    masters_on_host,
    staging_buffers,
    weight_buffers,
)
from parcomp.runtime.copies import Copied
from parcomp.runtime.cuts import Range
from parcomp.runtime.draws import Draws
from parcomp.runtime.fp8 import Surveyor
from parcomp.runtime.links import HostLink, Link
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.pinned import BlockPool, host_empty
from parcomp.runtime.routes import ExpertRoute, Section, route_of, sections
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
        # Among the job's models. It is first, so that ranks count alike where one runs out of memory below.
        self.number = dog.count_model() if (dog := watchdog.current()) else 1
        compute, reduce = DTYPES[plan.precision], DTYPES[plan.reduce]
        self.storage, self.mesh, self.compute_dtype, self.reduce_dtype = storage, mesh, compute, reduce
        self.plan, self.device = plan, mesh.world.device
        self.draw = Draws(seed, mesh.data_rank)
        self.route, self.on_host = route_of(mesh), masters_on_host(plan)
        self._expert_route = ExpertRoute(mesh)
        held = self.held = storage.held_by(mesh.pp_rank)
        self.slices = [
            Flats(
                self.new_slice(unit.trained.own(mesh.shard)).zero_(),
                torch.zeros(unit.frozen.own(mesh.shard), dtype=compute, device=self.device),
            )
            for unit in held.units
        ]
        self.trained = [self._cut(unit, flats.trained, True) for unit, flats in enumerate(self.slices)]
        frozen = [self._cut(unit, flats.frozen, False) for unit, flats in enumerate(self.slices)]
        self.parameters = {p.name: p.parameter for pieces in self.trained + frozen for p in pieces}

        self.surveyor = Surveyor(held, self.slices, self.route, mesh)
        self.weight_buffers = weight_buffers(held, plan).allocate(self.device)
        self.gradient_buffers = gradient_buffers(held, plan).allocate(self.device)
        staging = staging_buffers(held, plan).allocate(self.device)
        links: list[Link] = [HostLink(buffer) for buffer in staging] or [Link(), Link()]
        self.gather_link, self.reduce_link = links
        self.host_blocks = BlockPool(self.device)
        streams = [SideStream(self.device, communicates) for communicates in (True, True, True, False)]
        self.gather_stream, self.reduce_stream, self.tensor_stream, self.host_stream = streams
        self.relay_stream = SideStream(self.device)
        self.side_streams = [*streams, *self.route.streams, self.relay_stream]

        # Whether any place in a pipeline gathers layers anew for each pass.
        places = map(storage.held_by, range(mesh.pp))
        self.gathers_each_pass = mesh.shard > 1 and any(layers_in_turn(x, plan) for x in places)

        self.calls = 0  # that all ranks have made together
        self.live_calls: weakref.WeakSet[object] = weakref.WeakSet()  # that await backward
        self.failed_backwards = 0
        self.is_spoilt = False  # whether .grad may hold a part of one of those
        self.syncing = True  # False inside no_sync
        self.unsynced = False  # whether .grad may hold a part that the other replicas have not seen

    def qualified(self, name: str) -> str:
        """Of a call or a parameter, told apart from those of the job's other models."""
        return name + f" of model {self.number}" * (self.number > 1)

    def new_slice(self, size: int) -> torch.Tensor:
        """Memory for this rank's slice of a unit's masters, or of their gradients."""
        if self.on_host:
            return host_empty(size, MASTER_DTYPE, self.device)
        return torch.empty(size, dtype=MASTER_DTYPE, device=self.device)

    def sections(self, flat: Flat) -> list[Section]:
        return sections(flat, self.route, self._expert_route)

    @property
    def has_gradients(self) -> bool:
        return any(pieces[0].parameter.grad is not None for pieces in self.trained if pieces)

    def check_gradients(self) -> None:
        """Raises while `.grad` holds anything from before a backward failed."""
        if not self.is_spoilt:
            return
        gradients = (piece.parameter.grad for pieces in self.trained for piece in pieces)
        if any(getattr(x, "local", x).any() for x in gradients if x is not None):
            raise ParcompError(
                "a backward raised, and left a part of its gradient in .grad. Call zero_grad() on every "
                "rank, and begin the step again."
            )
        self.is_spoilt = False

    def join(self) -> None:
        """Ends a pass. From here on the host may write masters and read gradients that it keeps."""
        for stream in self.side_streams:
            stream.join()
        if self.on_host:
            self.gather_stream.synchronize()
            self.reduce_stream.synchronize()

    def _cut(self, unit: int, part: torch.Tensor, trained: bool) -> list[Piece]:
        """Every rank has every parameter, of which it owns nothing if it is another stage's."""
        flat = self.storage.units[unit].trained if trained else self.storage.units[unit].frozen
        holders = self.storage.holders(unit)
        held = self.sections(flat) if self.mesh.pp_rank in holders else []
        ranges, pieces = [x for section in held for x in section.ranges], []
        for slot in flat.slots:
            # The slice is its ranges in order, so what it has of a slot is contiguous in it.
            start, stop = (
                sum(min(max(edge, low), high) - low for low, high in ranges)
                for edge in (slot.offset, slot.stop)
            )
            ownership, copied = self._own(slot, tuple(_boxes(slot, ranges)))
            if self.mesh.pp_rank != holders[0]:
                ownership = replace(ownership, copies=ownership.boxes)
            parameter = nn.Parameter(ShardedTensor(part[start:stop], ownership), requires_grad=trained)
            pieces.append(Piece(slot.name, parameter, ownership, start, stop, copied))
        return pieces

    def _own(self, slot: Slot, boxes: tuple[Box, ...]) -> tuple[Ownership, tuple[Copied, ...]]:
        """From boxes of the slot to boxes of the parameter. A slot with copies is alike on all ranks."""
        rank, ranks = self.mesh.tp_rank, range(self.mesh.tp)
        held = list(_in_whole(slot, boxes, rank, ranks))
        if slot.ep > 1:
            first = self.mesh.ep_rank * slot.shape[0]
            held = [(replace(x, offsets=(first + x.offsets[0], *x.offsets[1:])), who) for x, who in held]
        counts = slot.ep > 1 or self.mesh.is_first_copy
        copies = tuple(box for box, holders in held if holders[0] != rank or not counts)
        own = tuple(box for box, _ in held)
        name = self.qualified(slot.name)
        ownership = Ownership(slot.whole_shape, own, self.mesh.model_group, copies, self.device, name)
        anyone = (x for other in ranks if slot.has_copies for x in _in_whole(slot, boxes, other, ranks))
        return ownership, tuple(Copied(*x) for x in dict.fromkeys(anyone) if len(x[1]) > 1)


def _boxes(slot: Slot, ranges: list[Range]) -> Iterator[Box]:
    """The boxes of a slot that lie in these ranges of its flat buffer, end to end."""
    at = 0
    for edges in ranges:
        start, stop = (min(max(edge, slot.offset), slot.stop) - slot.offset for edge in edges)
        yield from (replace(box, start=at + box.start) for box in boxes_of_range(slot.shape, start, stop))
        at += stop - start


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
