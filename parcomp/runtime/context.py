"""What context-parallel ranks send each other during one pass. Generated code calls it `cp`.

A sequence is cut into two chunks for each rank, and a rank's share is the chunk of its number and the one as
far from the end. So every rank has as much causal attention to do. A dimension may hold several sequences.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from parcomp.runtime import collectives
from parcomp.runtime.cuts import chunks_of, share_length
from parcomp.runtime.exchange import Channel, carried
from parcomp.runtime.shards import Shards


class Context(Channel):
    """A collective returns at once, and its result may be read after `wait`. Other methods are local."""

    def __init__(self, shards: Shards) -> None:
        mesh = shards.mesh
        # One stream for both kinds of exchange, so that no two of them wait for each other's processors.
        super().__init__(mesh.cp_group, mesh.cp_rank, mesh.cp, shards.tensor_stream)
        self.chunks = chunks_of(mesh.cp_rank, mesh.cp)

    def own_tokens(self, x: Tensor, dim: int, length: int, fill: int | None = None) -> Tensor:
        """A copy of this rank's share. Its padding is `fill`, or else the last token."""
        share = share_length(length, self._ranks)
        local = x.new_empty(self._shape(x, dim, length, share))
        self._deal(_by_token(x, dim, length), _by_token(local, dim, share), self._rank, fill)
        return local

    def pad_tokens(self, x: Tensor, dim: int, length: int) -> Tensor:
        """This rank's share in its place in a whole of zeros."""
        share = share_length(length, self._ranks)
        whole = x.new_zeros(self._shape(x, dim, share, length))
        for into, source, _ in self._pairs(
            _by_token(whole, dim, length), _by_token(x, dim, share), self._rank
        ):
            into.copy_(source)
        return whole

    def gather_tokens(self, x: Tensor, dim: int, length: int) -> Tensor:
        """The whole, from every rank's share."""
        share = share_length(length, self._ranks)
        whole, own = x.new_empty(self._shape(x, dim, share, length)), _by_token(x.contiguous(), dim, share)
        shares = own.new_empty(self._ranks, *own.shape)
        with self._task(whole, own, shares):
            collectives.all_gather(carried(shares), carried(own), self._group)
            self._join(_by_token(whole, dim, length), shares)
        return whole

    def scatter_tokens(self, x: Tensor, dim: int, length: int) -> Tensor:
        """This rank's share of the sum over ranks."""
        local = x.new_empty(self._shape(x, dim, length, share_length(length, self._ranks)))
        shares = self._dealt(_by_token(x, dim, length), fill=0)
        with self._task(local, shares):
            collectives.reduce_scatter_sum(local.view(-1), shares.view(-1), self._group)
        return local

    def to_heads(self, x: Tensor, length: int) -> Tensor:
        """From a share of [batch, seq, heads, dim] to all tokens of this rank's part of the heads."""
        batch, share, heads, width = x.shape
        sent = x.new_empty(self._ranks, batch, share, heads // self._ranks, width)
        sent.copy_(x.unflatten(2, (self._ranks, -1)).movedim(2, 0))
        received = torch.empty_like(sent)
        result = _reusing(sent, batch, length, *sent.shape[3:])
        with self._task(result, received):
            collectives.all_to_all(carried(received), carried(sent), self._group)
            self._join(result.flatten(2), received.flatten(3))
        return result

    def to_tokens(self, x: Tensor, is_gradient: bool = False) -> Tensor:
        """The way back from `to_heads`."""
        batch, _, heads, width = x.shape
        sent = self._dealt(x.flatten(2), fill=0 if is_gradient else None)
        received = torch.empty_like(sent)
        result = _reusing(sent, batch, sent.shape[2], self._ranks * heads, width)
        with self._task(result, received):
            collectives.all_to_all(carried(received), carried(sent), self._group)
            result.view(batch, sent.shape[2], self._ranks, heads * width).copy_(received.movedim(0, 2))
        return result

    def sum_shares(self, x: Tensor) -> Tensor:
        return self.all_reduce(x)

    @staticmethod
    def _shape(x: Tensor, dim: int, before: int, after: int) -> tuple[int, ...]:
        return *x.shape[:dim], x.shape[dim] // before * after, *x.shape[dim + 1 :]

    def _pairs(self, whole: Tensor, share: Tensor, rank: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each of a rank's chunks: its tokens in the whole and in the share, and its padding."""
        size = share.shape[1] // 2
        for number, chunk in zip(chunks_of(rank, self._ranks), share.split(size, 1), strict=True):
            tokens = whole[:, number * size : (number + 1) * size]
            yield tokens, chunk[:, : tokens.shape[1]], chunk[:, tokens.shape[1] :]

    def _deal(self, whole: Tensor, share: Tensor, rank: int, fill: int | None) -> None:
        for source, into, padding in self._pairs(whole, share, rank):
            into.copy_(source)
            if padding.shape[1] and fill is None:
                padding.copy_(whole[:, -1:])
            elif padding.shape[1] and fill is not None:
                padding.fill_(fill)

    def _dealt(self, whole: Tensor, fill: int | None) -> Tensor:
        """Every rank's share, along a new first dimension."""
        outer, length, inner = whole.shape
        shares = whole.new_empty(self._ranks, outer, share_length(length, self._ranks), inner)
        for rank, share in enumerate(shares):
            self._deal(whole, share, rank, fill)
        return shares

    def _join(self, whole: Tensor, shares: Tensor) -> None:
        for rank, share in enumerate(shares):
            for into, source, _ in self._pairs(whole, share, rank):
                into.copy_(source)


def _by_token(x: Tensor, dim: int, length: int) -> Tensor:
    """As [outer, length, inner]. It is a view of a tensor that is contiguous."""
    return x.reshape(math.prod(x.shape[: dim + 1]) // length, length, math.prod(x.shape[dim + 1 :]))


def _reusing(sent: Tensor, *shape: int) -> Tensor:
    """A result in the memory of what was sent, which is free by the time that it is written."""
    return sent.view(-1)[: math.prod(shape)].view(shape)
