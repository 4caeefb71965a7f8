"""How one dimension of a tensor is dealt out to tensor- or context-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

Range = tuple[int, int]


def even_ranges(size: int, ranks: int) -> list[Range]:
    """One range for each rank, in order. The first ranks get one more where `ranks` does not divide."""
    lengths = ((size + ranks - 1 - rank) // ranks for rank in range(ranks))
    return list(pairwise(accumulate(lengths, initial=0)))


def share_length(length: int, ranks: int) -> int:
    """A context-parallel rank's tokens of one sequence, with padding: two of 2 × `ranks` equal chunks."""
    return 2 * ((length + 2 * ranks - 1) // (2 * ranks))


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    """The numbers of those chunks: an early one, and one as late."""
    return rank, 2 * ranks - 1 - rank


@dataclass(frozen=True)
class Cut:
    """Each rank's ranges of a dimension, in order.

    A rank has several where a weight holds q, k and v side by side. Ranks share one where there are fewer KV
    heads than ranks.
    """

    size: int
    parts: tuple[tuple[Range, ...], ...]

    @classmethod
    def of(cls, mask: np.ndarray) -> Self:
        """From a boolean [ranks, size] of who holds what."""
        edges = (np.flatnonzero(np.diff(row, prepend=False, append=False)).tolist() for row in mask)
        return cls(mask.shape[1], tuple(tuple(zip(row[::2], row[1::2], strict=True)) for row in edges))

    @classmethod
    def even(cls, size: int, ranks: int, grain: int = 1) -> Self:
        """Whole grains to each rank, and what is left over to the last."""
        *others, (last, _) = ((a * grain, b * grain) for a, b in even_ranges(size // grain, ranks))
        return cls(size, tuple((part,) if part[0] < part[1] else () for part in (*others, (last, size))))

    @cached_property
    def mask(self) -> np.ndarray:
        mask = np.zeros((len(self.parts), self.size), dtype=bool)
        for row, ranges in zip(mask, self.parts, strict=True):
            for start, stop in ranges:
                row[start:stop] = True
        return mask

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in ranges) for ranges in self.parts)

    @cached_property
    def overlaps(self) -> bool:
        return bool((self.mask.sum(0) > 1).any())

    def exclusive(self) -> "Cut":
        """Each index with the first of its holders alone."""
        return Cut.of(self.mask & (self.mask.cumsum(0) == 1))

    def runs(self, rank: int) -> list[tuple[Range, tuple[int, ...]]]:
        """A rank's ranges, divided wherever their holders change, each with those holders."""
        if not self.overlaps:
            return [(part, (rank,)) for part in self.parts[rank]]
        edges = sorted({edge for ranges in self.parts for part in ranges for edge in part})
        held = (run for run in pairwise(edges) if self.mask[rank, run[0]])
        return [(run, tuple(np.flatnonzero(self.mask[:, run[0]]).tolist())) for run in held]


@dataclass(frozen=True)
class Split:
    """A tensor of which each rank holds some indices of one dimension."""

    dim: int
    cut: Cut

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.cut.lengths[rank], *shape[self.dim + 1 :])
