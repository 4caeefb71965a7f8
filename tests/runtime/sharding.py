"""Shard plain tensors by hand, as slices of one flat buffer, for the tests of ShardedTensor."""

import torch
import torch.distributed as dist

from parcomp.runtime.boxes import boxes_of_range
from parcomp.runtime.sharded import Ownership, ShardedTensor


def shard_range(whole, start, stop, group=None):
    ownership = Ownership(tuple(whole.shape), boxes_of_range(whole.shape, start, stop), group)
    return ShardedTensor(whole.detach().flatten()[start:stop].clone(), ownership)


def shard_flat(wholes, group=None):
    """The tensors laid end to end and cut evenly, so that a rank owns all, some or none of each."""
    rank, size = (0, 1) if group is None else (dist.get_rank(group), group.size())
    flat = torch.cat([whole.detach().flatten() for whole in wholes])
    low, high = len(flat) * rank // size, len(flat) * (rank + 1) // size
    shards, offset = [], 0
    for whole in wholes:
        start, stop = (min(max(edge - offset, 0), whole.numel()) for edge in (low, high))
        ownership = Ownership(tuple(whole.shape), boxes_of_range(whole.shape, start, stop), group)
        shards.append(ShardedTensor(flat[offset + start : offset + stop], ownership))
        offset += whole.numel()
    return shards
