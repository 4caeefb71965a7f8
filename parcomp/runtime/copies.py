"""Weights of which several tensor-parallel ranks hold a copy. Each holder computes an addend of the gradient.

The addends are summed last, after the reductions over data ranks, whose rounding may differ from one
tensor-parallel rank to the next. So every holder gets the same bits, and the copies never drift.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from parcomp.runtime import collectives
from parcomp.runtime.boxes import Box

# Elements in one all-reduce, unless one box is larger.
_BUCKET = 2**25


class Copied(NamedTuple):
    """A box that several ranks hold. Ranks with one place in their shard groups list the same boxes."""

    box: Box
    holders: tuple[int, ...]


Gradient = tuple[torch.Tensor, Sequence[Copied]]  # a parameter's local gradient, and its copied boxes


def count_once(gradients: Sequence[Gradient], rank: int) -> None:
    """Turns finished gradients back into addends, so that backward can add to them."""
    views = [c.box.within(local) for local, copied in gradients for c in copied if rank in c.holders[1:]]
    if views:
        torch._foreach_zero_(views)


def sum_addends(
    gradients: Sequence[Gradient], rank: int, group: dist.ProcessGroup, device: torch.device
) -> None:
    for bucket in _buckets(gradients):
        sizes = [copied.box.numel for _, copied in bucket]
        total = bucket[0][0].new_zeros(sum(sizes))
        held = [(*entry, part) for entry, part in zip(bucket, total.split(sizes), strict=True)]
        held = [(local, copied, part) for local, copied, part in held if rank in copied.holders]
        own = [copied.box.within(local) for local, copied, _ in held]
        packed = [part.view(copied.box.sizes) for _, copied, part in held]
        if held:
            torch._foreach_copy_(packed, own)
        collectives.all_reduce_sum_on(device, total, group)
        if held:
            torch._foreach_copy_(own, packed)


def _buckets(gradients: Sequence[Gradient]) -> Iterator[list[tuple[torch.Tensor, Copied]]]:
    bucket: list[tuple[torch.Tensor, Copied]] = []
    size = 0
    for local, copied in ((local, copied) for local, boxes in gradients for copied in boxes):
        if bucket and size + copied.box.numel > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append((local, copied))
        size += copied.box.numel
    if bucket:
        yield bucket
