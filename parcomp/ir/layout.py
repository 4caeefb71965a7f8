"""Layouts: how the tensor-parallel ranks hold a value between them."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parcomp.runtime.cuts import Cut, Split


class Unsplit(enum.Enum):
    WHOLE = "whole"  # every rank has the value
    PARTIAL = "partial"  # every rank has an addend of it


WHOLE, PARTIAL = Unsplit


@dataclass(frozen=True)
class Rows:
    """The first `dims` dimensions count as one run of tokens, of which each rank has an even share.

    A share is contiguous in the whole, so collectives need no reordering. Locally it has the shape
    [1, ..., 1, share, ...], in which every dimension keeps its number.
    """

    dims: int

    def count(self, shape: Sequence[Any]) -> Any:
        return math.prod(shape[: self.dims])


Layout = Unsplit | Rows | Split


def split_by(dim: int, mask: np.ndarray) -> Layout | None:
    """The layout that a boolean [ranks, size] describes, or None if an index or a rank is unused."""
    if not (mask.any(0).all() and mask.any(1).all()):
        return None
    return WHOLE if mask.all() else Split(dim, Cut.of(mask))


def local_shape(shape: Sequence[Any], layout: Layout, rank: int, ranks: int) -> tuple[Any, ...]:
    if isinstance(layout, Rows):
        share = (layout.count(shape) + (ranks - 1 - rank)) // ranks
        return (*[1] * (layout.dims - 1), share, *shape[layout.dims :])
    return layout.local_shape(shape, rank) if isinstance(layout, Split) else tuple(shape)


def share(layout: Layout, ranks: int) -> float:
    """How much of a value the average rank holds."""
    if isinstance(layout, Split):
        return sum(layout.cut.lengths) / layout.cut.size / ranks
    return 1 / ranks if isinstance(layout, Rows) else 1.0


def overlaps(layout: Layout) -> bool:
    return isinstance(layout, Split) and layout.cut.overlaps
