"""Where each parameter lives: its unit, and its place in that unit's flat buffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from parcomp.runtime.cuts import Range, Split

# Elements. Parameters and ranks' slices start on a multiple of this, for 16-byte loads in any dtype.
ALIGNMENT = 16
# Elements of a rank's slice in one piece of a hierarchical collective.
SMALLEST_PIECE = 2**17


@dataclass(frozen=True)
class Fp8:
    """A parameter's part in fp8 compute. The default is none."""

    # Of a matrix that linears multiply by in fp8: which of its flat buffer's scales it has. Siblings share.
    scale: int | None = None
    # In a flat buffer whose matrices are all gathered in fp8: where its vectors start, which come apart.
    vectors_at: int | None = None
    reason: str = field(default="", compare=False)  # why a matrix stays in bf16

    @property
    def is_gathered(self) -> bool:
        return self.scale is not None and self.vectors_at is not None


@dataclass(frozen=True)
class Slot:
    """The place in a flat buffer, counted in elements, of a tensor-parallel rank's part of a parameter."""

    name: str
    shape: tuple[int, ...]
    offset: int
    split: Split | None = None  # None where every such rank holds all of it
    abuts: bool = True  # whether, on every such rank, it starts where the slot before it stops
    fp8: Fp8 = Fp8()
    ep: int = 1  # the ranks that deal out its first dimension, which counts experts

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = [n * self.ep if dim == 0 else n for dim, n in enumerate(self.shape)]
        if self.split is not None:
            shape[self.split.dim] = self.split.cut.size
        return tuple(shape)

    @property
    def has_copies(self) -> bool:
        """Whether, under tensor parallelism, some element has several holders."""
        return self.split is None or self.split.cut.overlaps

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class Flat:
    """Parameters laid end to end. `size` includes the padding that makes equal slices for all ranks."""

    slots: tuple[Slot, ...] = ()
    size: int = 0
    # Under ep: the elements at its start that are this rank's experts, and the ranks they are split over.
    experts: int = 0
    expert_shard: int = 1

    def own(self, shard: int) -> int:
        """The elements of a rank's slice."""
        return self.experts // self.expert_shard + (self.size - self.experts) // shard

    @property
    def vectors_at(self) -> int | None:
        """None unless it is gathered in fp8."""
        return self.slots[0].fp8.vectors_at if self.slots else None

    @cached_property
    def scaled(self) -> list[Range]:
        """What each of its scales covers."""
        found: dict[int, Range] = {}
        for slot in self.slots:
            if slot.fp8.scale is not None:
                found[slot.fp8.scale] = found.get(slot.fp8.scale, (slot.offset,))[0], slot.stop
        return list(found.values())


def pipeline_stages(slice_size: int) -> int:
    """Into how many pieces a hierarchical collective is cut, for a rank's slice of so many elements.

    One piece crosses the network while the one before it moves inside the node. Each costs a latency.
    """
    return next((n for n in (4, 2) if slice_size % (8 * n) == 0 and slice_size >= n * SMALLEST_PIECE), 1)


def expert_shard(shard: int, ep: int) -> int:
    """Over how many ranks an expert is split: those of a shard group that `ep` gives the same experts."""
    return shard // math.gcd(shard, ep)


def padded_size(size: int, shard: int) -> int:
    """Of a flat buffer: equal, aligned slices, and in a large one as many equal pieces as there can be."""
    is_large = shard > 1 and size >= shard * 2 * SMALLEST_PIECE
    multiple = shard * ALIGNMENT * (2 if is_large else 1)
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Unit:
    """Parameters that are gathered together, and whose gradients are reduced together.

    A layer takes turns with its neighbours on the shared buffers and is gathered again for backward. Any
    other unit is gathered once a call into memory of its own, and held for as long as it is read.
    """

    name: str
    trained: Flat
    frozen: Flat
    is_layer: bool

    def name_of(self, slot: Slot) -> str:
        """A parameter's name inside its layer, which is the same in equal layers."""
        return slot.name.removeprefix(self.name + ".") if self.is_layer else slot.name


@dataclass(frozen=True)
class Storage:
    """All units in the order in which forward gathers them. Fixed by `compile`, alike on all data ranks."""

    units: tuple[Unit, ...]
    tp: int = 1
    tp_rank: int = 0
    fp8: bool = False
    ep: int = 1
    # In a pipeline: the units that each stage reads. Stage s runs on the ranks with pp_rank s % pp.
    stages: tuple[tuple[int, ...], ...] = ()
    pp: int = 1

    def holders(self, unit: int) -> tuple[int, ...]:
        """The places in the pipeline that keep a unit: several where stages are tied by it."""
        places = {stage % self.pp for stage, units in enumerate(self.stages) if unit in units}
        return tuple(sorted(places)) or (0,)

    def held_by(self, pp_rank: int) -> "Storage":
        """Other places' units keep their numbers, and are empty."""
        units = (
            unit if pp_rank in self.holders(index) else Unit(unit.name, Flat(), Flat(), False)
            for index, unit in enumerate(self.units)
        )
        return replace(self, units=tuple(units)) if self.stages else self

    def slots(self) -> Iterator[tuple[int, bool, Slot]]:
        """Every parameter as (index of its unit, whether it is trained, its slot)."""
        for index, unit in enumerate(self.units):
            yield from ((index, True, slot) for slot in unit.trained.slots)
            yield from ((index, False, slot) for slot in unit.frozen.slots)

    @property
    def layers(self) -> list[int]:
        return [index for index, unit in enumerate(self.units) if unit.is_layer]
