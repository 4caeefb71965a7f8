"""Boxes: the rectangular pieces of a tensor that a rank owns, and where they lie in its flat local part."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from parcomp.runtime.cuts import Range


@dataclass(frozen=True)
class Box:
    """The elements whose index along each dimension d lies in [offsets[d], offsets[d] + sizes[d]).

    In the local part they begin at `start`, and are `strides` apart.
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects this box from the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.sizes, strict=True))

    def within(self, local: torch.Tensor) -> torch.Tensor:
        """This box as a view of a contiguous local part."""
        return local.as_strided(self.sizes, self.strides, local.storage_offset() + self.start)


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> tuple[Box, ...]:
    """The boxes that cover elements [start, stop) of a row-major tensor, in order. None is empty."""
    if start == stop:
        return ()
    if not 0 <= start < stop <= math.prod(shape):
        raise ValueError(f"[{start}, {stop}) is not a range of the elements of shape {tuple(shape)}")
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return tuple(
        Box(offsets, sizes, sum(map(int.__mul__, offsets, strides)) - start, strides)
        for offsets, sizes in _cover(tuple(shape), start, stop)
    )


def _cover(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """At most three parts: the end of a first row, whole rows, and the start of a last row."""
    if not shape:
        yield (), ()
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = 0 if column else (stop - start) // row_size
        if whole_rows:
            yield (row,) + (0,) * len(row_shape), (whole_rows, *row_shape)
            start += whole_rows * row_size
        else:
            end = min(row_size, column + stop - start)
            for offsets, sizes in _cover(row_shape, column, end):
                yield (row, *offsets), (1, *sizes)
            start += end - column


def moved(box: Box, dim: int, held: Range, to: int) -> Box | None:
    """What a box has of the indices `held` along `dim`, in a tensor where those begin at `to`."""
    first, last = max(box.offsets[dim], held[0]), min(box.offsets[dim] + box.sizes[dim], held[1])
    if first >= last:
        return None
    return replace(
        box,
        offsets=(*box.offsets[:dim], first - held[0] + to, *box.offsets[dim + 1 :]),
        sizes=(*box.sizes[:dim], last - first, *box.sizes[dim + 1 :]),
        start=box.start + (first - box.offsets[dim]) * box.strides[dim],
    )


def cut(whole: torch.Tensor, boxes: Sequence[Box]) -> torch.Tensor:
    """The local part that these boxes fill. It may share memory with `whole`."""
    if len(boxes) == 1:
        return whole[boxes[0].slices].reshape(-1)
    local = whole.new_empty(sum(box.numel for box in boxes))
    for box in boxes:
        box.within(local).copy_(whole[box.slices])
    return local


def paste(whole: torch.Tensor, boxes: Sequence[Box], local: torch.Tensor) -> None:
    """The inverse of `cut`: write `local` into the boxes of `whole`."""
    for box in boxes:
        whole[box.slices].copy_(box.within(local))
