"""The weight gradients of one backward pass, from the buffers that GEMMs write to each `.grad`."""

from collections.abc import Sequence
from functools import cached_property

import torch

from parcomp.errors import ParcompError
from parcomp.plan.resolution import settled
from parcomp.runtime import collectives, copies
from parcomp.runtime.buffers import MASTER_DTYPE
from parcomp.runtime.profiling import span
from parcomp.runtime.recording import Recording
from parcomp.runtime.routes import Section
from parcomp.runtime.sharded import ShardedTensor
from parcomp.runtime.shards import Piece, Shards
from parcomp.runtime.turns import about

_VOTES = "votes"


class Gradients:
    def __init__(self, shards: Shards, reached: frozenset[str], recording: Recording | None = None) -> None:
        """`reached` names the parameters that get a gradient on this rank."""
        self._shards, self._reached, self._recording = shards, reached, recording
        self._whole: dict[int, torch.Tensor] = {}
        self._in_flight: dict[int, list[torch.Tensor]] = {}
        # Every rank votes, but only one that misses a parameter waits to read the count.
        self._names = [piece.name for pieces in shards.trained for piece in pieces]
        if len(reached) == len(self._names):
            self._votes = torch.ones(len(reached), device=shards.device)
        else:
            self._votes = torch.tensor([float(n in reached) for n in self._names], device=shards.device)
        if self._names and shards.mesh.world.group is not None:
            with shards.reduce_stream.task(_VOTES), about("which parameters have a gradient"):
                collectives.all_reduce_sum(self._votes, shards.mesh.world.group)
        if shards.mesh.tp > 1:
            copies.count_once(self._with_copies(), shards.mesh.tp_rank)

    def __getitem__(self, unit: int) -> torch.Tensor:
        return self._whole[unit]

    def claim(self, unit: int, buffer: int | None = None, zero: Sequence[tuple[int, int]] = ()) -> None:
        """Takes a shared buffer, or new memory, for a unit's gradient. `zero` is what nothing will write."""
        shards = self._shards
        size = shards.storage.units[unit].trained.size
        if buffer is not None:
            self._whole[unit] = shards.gradient_buffers[buffer][:size]
        elif self._recording and unit in self._recording.what.units:
            self._recording.take_back(unit)
            self._whole[unit] = self._recording.memory("gradient", unit, size, shards.reduce_dtype)
        else:
            self._whole[unit] = torch.empty(size, dtype=shards.reduce_dtype, device=shards.device)
        for start, stop in zero:
            self._whole[unit][start:stop].zero_()

    def reduce_held(self, held: dict[int, torch.Tensor]) -> None:
        """Ends a pipeline's backward. `held` has the whole gradient of each of this rank's units, in fp32."""
        shards, mesh = self._shards, self._shards.mesh
        holders = [shards.storage.holders(unit) for unit in range(len(shards.trained))]
        tied = [unit for unit, places in enumerate(holders) if len(places) > 1 and mesh.pp_rank in places]
        # Like copies under tp: what a later holder has is an addend, until all are summed last.
        for local in (x for unit in tied if mesh.pp_rank != holders[unit][0] for x in self._locals(unit)):
            local.zero_()
        for unit in reversed(range(len(shards.trained))):
            if unit in held:
                while len(self._in_flight) >= settled(shards.plan.gradient_buffers):
                    self.wait(next(iter(self._in_flight)))
                self._whole[unit] = held.pop(unit).to(shards.reduce_dtype)
                self.reduce(unit)
                continue
            for piece in shards.trained[unit]:
                if self._local(piece) is None and self._is_reached(piece.name):
                    piece.parameter.grad = ShardedTensor(shards.new_slice(0), piece.ownership)
        for unit in list(self._in_flight):
            self.wait(unit)
        if shards.on_host:
            shards.reduce_stream.synchronize()
        if mesh.tp > 1:
            self.sum_copies()
        for unit in tied:
            group = mesh.tie_groups[holders[unit]]
            assert group is not None
            for local in filter(torch.numel, self._locals(unit)):
                with about(f"the tied gradient of {shards.storage.units[unit].name}"):
                    collectives.all_reduce_sum_on(shards.device, local, group)

    def reduce(self, unit: int) -> None:
        """Starts averaging a unit's gradient over the data ranks, and adding it to `.grad`."""
        shards, self._in_flight[unit] = self._shards, []
        flat = shards.storage.units[unit].trained
        for section in shards.sections(flat):
            pairs = zip(flat.slots, shards.trained[unit], strict=True)
            self._reduce(unit, section, [piece for slot, piece in pairs if section.holds(slot)])

    def _reduce(self, unit: int, section: Section, pieces: list[Piece]) -> None:
        shards, whole, route = self._shards, self._whole[unit][section.whole], section.route
        mesh, link, first = shards.mesh, shards.reduce_link, section.own.start
        present = [(piece, self._local(piece)) for piece in pieces]
        old = [(piece, local) for piece, local in present if local is not None]
        new = [piece for piece, local in present if local is None and self._is_reached(piece.name)]

        mean = kept = route.landing(whole)
        is_as_kept = whole.dtype == MASTER_DTYPE and not shards.on_host
        if new and (mesh.shard > 1 or not is_as_kept):
            kept = shards.new_slice(mean.numel())
            mean = kept if is_as_kept and mesh.shard > 1 else mean
        self._in_flight[unit].append(kept)
        totals = [local for _, local in old]
        addends = [mean[piece.start - first : piece.stop - first] for piece, _ in old]

        name = shards.storage.units[unit].name
        with shards.reduce_stream.task(unit), span("reduce", name), about(f"the gradient of {name}"):
            route.reduce(mean, whole)
            replicas = route.replicas if shards.syncing else None
            # What earlier passes have averaged is equal on all replicas, so averaging it again keeps it.
            catches_up = replicas is not None and shards.unsynced
            if old and catches_up:
                link.add_to_working(addends, totals)
            if replicas is not None:
                collectives.all_reduce_mean(mean, replicas)
            if old:
                (link.download if catches_up else link.add_to_kept)(totals, addends)
            if kept is not mean:
                link.download([kept], [mean])
        parts = [kept[piece.start - first : piece.stop - first] for piece in new]
        if self._recording and self._recording.holds(kept):
            parts = [part.detach() for part in parts]  # A view would keep its base after it had moved.
            self._recording.lend(unit, parts)
        for piece, part in zip(new, parts, strict=True):
            piece.parameter.grad = ShardedTensor(part, piece.ownership)

    def wait(self, unit: int) -> None:
        """Holds later computation until a unit is reduced, after which its buffer is free."""
        self._shards.reduce_stream.wait(unit)
        del self._whole[unit], self._in_flight[unit]

    def sum_copies(self) -> None:
        """Completes the reduced gradients of weights that several tensor-parallel ranks hold."""
        mesh = self._shards.mesh
        assert mesh.tp_group is not None
        if self._shards.on_host:
            self._shards.reduce_stream.synchronize()
        with about("the gradients that several tp ranks hold"):
            copies.sum_addends(self._with_copies(), mesh.tp_rank, mesh.tp_group, mesh.world.device)

    def _with_copies(self) -> list[copies.Gradient]:
        pieces = (piece for pieces in self._shards.trained for piece in pieces if piece.copied)
        return [(local, piece.copied) for piece in pieces if (local := self._local(piece)) is not None]

    def _locals(self, unit: int) -> list[torch.Tensor]:
        return [local for piece in self._shards.trained[unit] if (local := self._local(piece)) is not None]

    def _is_reached(self, name: str) -> bool:
        return name in self._reached or name in self._reached_anywhere

    @cached_property
    def _reached_anywhere(self) -> frozenset[str]:
        self._shards.reduce_stream.wait(_VOTES)
        return frozenset(name for name, votes in zip(self._names, self._votes.tolist(), strict=True) if votes)

    @staticmethod
    def _local(piece: Piece) -> torch.Tensor | None:
        grad = piece.parameter.grad
        if grad is None:
            return None
        if not isinstance(grad, ShardedTensor):
            raise ParcompError(
                f"{piece.name}.grad was replaced by a plain tensor, which backward cannot add to. "
                "Write into the gradient with copy_, or set it to None."
            )
        return grad.local
