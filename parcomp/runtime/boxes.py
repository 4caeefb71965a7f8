"""Boxes: the rectangular pieces of a tensor that a rank owns, and their elements laid end to end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Box:
    """The elements whose index along each dimension d lies in [offsets[d], offsets[d] + sizes[d])."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects this box from the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.sizes, strict=True))


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> tuple[Box, ...]:
    """The boxes that cover elements [start, stop) of a row-major tensor, in order. None is empty."""
    if start == stop:
        return ()
    if not 0 <= start < stop <= math.prod(shape):
        raise ValueError(f"[{start}, {stop}) is not a range of the elements of shape {tuple(shape)}")
    return tuple(_cover(tuple(shape), start, stop))


def _cover(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """At most three parts: the end of a first row, whole rows, and the start of a last row."""
    if not shape:
        yield Box((), ())
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = 0 if column else (stop - start) // row_size
        if whole_rows:
            yield Box((row,) + (0,) * len(row_shape), (whole_rows, *row_shape))
            start += whole_rows * row_size
        else:
            end = min(row_size, column + stop - start)
            for box in _cover(row_shape, column, end):
                yield Box((row, *box.offsets), (1, *box.sizes))
            start += end - column


def cut(whole: torch.Tensor, boxes: Sequence[Box]) -> torch.Tensor:
    """The boxes' elements as a 1-D tensor, which may share memory with `whole`."""
    pieces = [whole[box.slices].reshape(-1) for box in boxes]
    if not pieces:
        return whole.new_empty(0)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def paste(whole: torch.Tensor, boxes: Sequence[Box], local: torch.Tensor) -> None:
    """The inverse of `cut`: write `local` into the boxes of `whole`."""
    start = 0
    for box in boxes:
        whole[box.slices].copy_(local[start : start + box.numel].view(box.sizes))
        start += box.numel
