"""Where each parameter lives: its unit, and its place in that unit's flat buffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """One parameter's place in a flat buffer, counted in elements."""

    name: str
    shape: tuple[int, ...]
    offset: int

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class Flat:
    """Parameters laid end to end. `size` includes the padding that makes equal slices for all ranks."""

    slots: tuple[Slot, ...] = ()
    size: int = 0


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


@dataclass(frozen=True)
class Storage:
    """All units in the order in which forward gathers them. Fixed by `compile`, and equal on all ranks."""

    units: tuple[Unit, ...]

    def slots(self) -> Iterator[tuple[int, bool, Slot]]:
        """Every parameter as (index of its unit, whether it is trained, its slot)."""
        for index, unit in enumerate(self.units):
            yield from ((index, True, slot) for slot in unit.trained.slots)
            yield from ((index, False, slot) for slot in unit.frozen.slots)

    @property
    def layers(self) -> list[int]:
        return [index for index, unit in enumerate(self.units) if unit.is_layer]
