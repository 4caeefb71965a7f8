"""What ranks tell each other once a call, so that they can gather matrices in fp8.

A matrix's scale needs the largest magnitude in every rank's slice of it. The vectors that share its flat
buffer, such as norms and biases, must not be rounded to fp8. One all-reduce carries both: a table of fp32
values, whose bits it takes as integers for their maximum. Among magnitudes that is the largest, or a NaN, and
an element of a vector meets only the least integer, which the ranks that do not own it send.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parcomp.kernels.fp8 import FORWARD, scale_for
from parcomp.runtime import collectives
from parcomp.runtime.cuts import Range
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.routes import Route
from parcomp.runtime.storage import ALIGNMENT, Flat, Storage

# Elements from one scale to the next, since cuBLAS wants each on a multiple of 16 bytes.
SCALE_STRIDE = 4
_ABSENT = torch.iinfo(torch.int32).min

Key = tuple[int, bool]  # a unit, and whether the flat buffer is its trained one


class Entry(NamedTuple):
    """A flat buffer that is gathered in fp8, and its places in the table."""

    flat: Flat
    scales: slice  # among the magnitudes, which come first
    vectors: slice  # among what follows them


class Table(NamedTuple):
    entries: dict[Key, Entry]
    magnitudes: int
    size: int


def table_of(storage: Storage) -> Table:
    entries, scales, vectors = {}, 0, 0
    for index, unit in enumerate(storage.units):
        for trained, flat in ((True, unit.trained), (False, unit.frozen)):
            if flat.vectors_at is not None:
                count = len(flat.scaled) * SCALE_STRIDE
                length = -(-(flat.slots[-1].stop - flat.vectors_at) // ALIGNMENT) * ALIGNMENT
                entries[index, trained] = Entry(
                    flat, slice(scales, scales + count), slice(vectors, vectors + length)
                )
                scales, vectors = scales + count, vectors + length
    return Table(entries, scales, scales + vectors)


class Survey(NamedTuple):
    """The table as one call found it."""

    scales: Tensor
    vectors: Tensor  # in bf16


class Stretch(NamedTuple):
    """A part of this rank's slice that has one scale."""

    source: Tensor
    place: slice  # in the whole buffer
    scale: int  # its place among all the scales


class Surveyor:
    """Fills the table anew for each call, so no change of a weight can go unseen."""

    def __init__(
        self, storage: Storage, slices: Sequence[Sequence[Tensor]], route: Route, mesh: Mesh
    ) -> None:
        self.table, self._mesh = table_of(storage), mesh
        self.stretches: dict[Key, list[Stretch]] = {}
        self._vectors: list[tuple[slice, Tensor]] = []
        # Masters and frozen weights differ in dtype, and perhaps in device.
        matrices: dict[bool, dict[int, Tensor]] = {True: {}, False: {}}
        for (unit, trained), (flat, scales, vectors) in self.table.entries.items():
            part, ranges = slices[unit][not trained], route.ranges(flat.size)
            stretches = self.stretches[unit, trained] = []
            for scale, covered in zip(
                range(scales.start, scales.stop, SCALE_STRIDE), flat.scaled, strict=True
            ):
                if found := list(_owned(covered, ranges)):
                    stretches += [Stretch(part[own], place, scale) for own, place in found]
                    matrices[trained][scale] = part[found[0][0].start : found[-1][0].stop]
            first = flat.vectors_at or 0
            shift = self.table.magnitudes + vectors.start - first
            for own, place in _owned((first, first + vectors.stop - vectors.start), ranges):
                self._vectors.append((slice(place.start + shift, place.stop + shift), part[own]))
        self._matrices = [
            (torch.tensor(list(found), device=mesh.world.device), list(found.values()))
            for found in matrices.values()
            if found
        ]

    def survey(self) -> Survey:
        """Collective, over the ranks that hold one model between them."""
        mesh, (_, count, size) = self._mesh, self.table
        bits = torch.full((size,), _ABSENT, dtype=torch.int32, device=mesh.world.device)
        values = bits.view(torch.float32)
        for places, matrices in self._matrices:
            largest = torch.stack(torch._foreach_norm(matrices, torch.inf)).abs_()
            values.index_copy_(0, places, largest.to(values))
        for place, source in self._vectors:
            values[place].copy_(source, non_blocking=True)
        collectives.all_reduce_max(bits, mesh.shard_group)
        # The vectors differ between tensor-parallel ranks.
        collectives.all_reduce_max(bits[:count], mesh.tp_group)
        return Survey(scale_for(values[:count], FORWARD), values[count:].bfloat16())


def _owned(covered: Range, ranges: list[Range]) -> Iterator[tuple[slice, slice]]:
    """What a rank that owns these ranges has of a flat buffer's `covered`: where in its slice, and where."""
    at = 0
    for low, high in ranges:
        start, stop = max(covered[0], low), min(covered[1], high)
        if start < stop:
            yield slice(at + start - low, at + stop - low), slice(start, stop)
        at += high - low
