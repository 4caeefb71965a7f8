"""What tensor-parallel ranks send each other during one pass. Generated code calls it `tp`.

`dim` and `parts` say how a value is split. `parts` lists each rank's ranges of `dim`, as starts and stops in
turn. Without it, the dimensions up to `dim` count as one run of tokens, which is dealt out evenly.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from parcomp.runtime import collectives
from parcomp.runtime.cuts import Range, even_ranges
from parcomp.runtime.shards import Shards
from parcomp.runtime.streams import SideStream

Parts = Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class _Deal:
    """A whole tensor seen as [outer, size, inner], and each rank's ranges of the middle dimension."""

    outer: int
    size: int
    inner: int
    ranges: list[list[Range]]
    lengths: list[int]
    local_shape: tuple[int, ...]

    @property
    def is_regular(self) -> bool:
        """Whether the whole is the ranks' parts end to end, all of one length, as a collective has it."""
        length = self.lengths[0]
        return self.outer == 1 and all(
            ranges == [(rank * length, (rank + 1) * length)] for rank, ranges in enumerate(self.ranges)
        )

    def pairs(self, whole: Tensor, part: Tensor, rank: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a contiguous whole, and of a rank's part as [outer, length or more, inner]."""
        whole, at = whole.view(self.outer, self.size, self.inner), 0
        for start, stop in self.ranges[rank]:
            yield whole[:, start:stop], part[:, at : at + stop - start]
            at += stop - start

    def staging(self, like: Tensor) -> Tensor:
        """Room for every rank's part, padded to the longest."""
        return like.new_empty(len(self.ranges), self.outer, max(self.lengths), self.inner)

    def part(self, local: Tensor, rank: int) -> Tensor:
        return local.view(self.outer, self.lengths[rank], self.inner)


class Channel:
    """The collectives of one group that are under way on a side stream."""

    def __init__(self, group: collectives.Group, rank: int, ranks: int, stream: SideStream) -> None:
        assert group is not None
        self._group, self._rank, self._ranks, self._stream = group, rank, ranks, stream
        self._in_flight: dict[int, tuple[Tensor, ...]] = {}

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        with self._task(total):
            collectives.all_reduce_sum(total, self._group)
        return total

    def wait(self, result: Tensor) -> None:
        """Holds later computation until a collective has filled its result."""
        self._stream.wait(id(result))
        del self._in_flight[id(result)]

    @contextmanager
    def _task(self, result: Tensor, *others: Tensor) -> Iterator[None]:
        """Keeps all that the side stream touches alive until the wait."""
        self._in_flight[id(result)] = result, *others
        with self._stream.task(id(result)):
            yield


class Exchange(Channel):
    """A collective returns at once, and its result may be read after `wait`. Other methods are local."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards.mesh.tp_group, shards.mesh.tp_rank, shards.mesh.tp, shards.tensor_stream)

    def all_gather(self, x: Tensor, shape: Sequence[int], dim: int, parts: Parts = None) -> Tensor:
        """The whole, of this shape, from every rank's part."""
        deal, x, whole = self._deal(shape, dim, parts), x.contiguous(), x.new_empty(shape)
        if deal.is_regular:
            with self._task(whole, x):
                collectives.all_gather(carried(whole), carried(x), self._group)
            return whole
        staging = deal.staging(x)
        with self._task(whole, x, staging):
            staging[self._rank, :, : deal.lengths[self._rank]].copy_(deal.part(x, self._rank))
            collectives.all_gather(carried(staging), carried(staging[self._rank]), self._group)
            for rank, part in enumerate(staging):
                for into, source in deal.pairs(whole, part, rank):
                    into.copy_(source)
        return whole

    def reduce_scatter(self, x: Tensor, dim: int, parts: Parts = None) -> Tensor:
        """This rank's part of the sum over ranks."""
        deal, x = self._deal(x.shape, dim, parts), x.contiguous()
        local = x.new_empty(deal.local_shape)
        if deal.is_regular:
            with self._task(local, x):
                collectives.reduce_scatter_sum(local.view(-1), x.view(-1), self._group)
            return local
        staging = deal.staging(x)
        total = torch.empty_like(staging[0])
        with self._task(local, x, staging, total):
            for rank, part in enumerate(staging):
                for source, into in deal.pairs(x, part, rank):
                    into.copy_(source)
            collectives.reduce_scatter_sum(total.view(-1), staging.view(-1), self._group)
            deal.part(local, self._rank).copy_(total[:, : deal.lengths[self._rank]])
        return local

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x` along a new first dimension, ready to be read."""
        stacked = self.all_gather(x, (self._ranks, *x.shape), 0)
        self.wait(stacked)
        return stacked

    def own_part(self, x: Tensor, dim: int, parts: Parts = None) -> Tensor:
        """A copy of this rank's part of a whole. A view would keep all of the whole alive."""
        deal = self._deal(x.shape, dim, parts)
        local = x.new_empty(deal.local_shape)
        for source, into in deal.pairs(x.contiguous(), deal.part(local, self._rank), self._rank):
            into.copy_(source)
        return local

    def pad_part(self, x: Tensor, shape: Sequence[int], dim: int, parts: Parts = None) -> Tensor:
        """This rank's part in its place in a whole of zeros."""
        deal, whole = self._deal(shape, dim, parts), x.new_zeros(shape)
        for into, source in deal.pairs(whole, deal.part(x.contiguous(), self._rank), self._rank):
            into.copy_(source)
        return whole

    def once(self, x: Tensor) -> Tensor:
        """`x` on the first rank and zeros on the others, so that a sum over ranks counts it once."""
        return torch.zeros_like(x) if self._rank else x.clone()

    def _deal(self, shape: Sequence[int], dim: int, parts: Parts) -> _Deal:
        before, after = tuple(shape[:dim]), tuple(shape[dim + 1 :])
        if parts is None:
            size, before = math.prod(shape[: dim + 1]), (1,) * dim
            ranges = [[part] for part in even_ranges(size, self._ranks)]
        else:
            size = shape[dim]
            ranges = [list(zip(edges[::2], edges[1::2], strict=True)) for edges in parts]
        lengths = [sum(stop - start for start, stop in own) for own in ranges]
        local_shape = (*before, lengths[self._rank], *after)
        return _Deal(math.prod(before), size, math.prod(after), ranges, lengths, local_shape)


def carried(tensor: Tensor) -> Tensor:
    """Flat, and as bytes where a back end might not know the dtype."""
    flat = tensor.view(-1)
    return flat if flat.is_floating_point() else flat.view(torch.uint8)
