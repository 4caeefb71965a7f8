"""The rule for operators that only change a tensor's shape. A rank keeps the very elements that it had."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from parcomp.ir.graph import aten, val
from parcomp.ir.layout import PARTIAL, Layout, Rows, split_by
from parcomp.ir.sizes import same, size
from parcomp.passes.partition.strategy import Local, Rule, Site, Strategy
from parcomp.runtime.cuts import Cut, Split

# Elements in dimensions that are merged or parted. Who holds each is worked out one by one.
_LARGEST_GROUP = 2**22


class Reshape(Rule):
    def strategies(self, site: Site) -> Iterator[Strategy]:
        source, result = site.ports
        before, after = val(source).shape, val(result).shape
        down = ((layout, _carried(layout, before, after)) for layout in site.proposed(source))
        up = ((_carried(layout, after, before), layout) for layout in site.proposed(result))
        yield from (Strategy((one,), (other,)) for one, other in (*down, *up) if one and other)

    def suggestions(self, site: Site) -> Iterator[tuple[Node, Layout]]:
        """A width that is parted into heads may be split by heads."""
        source, result = site.ports
        after = [size(n) for n in val(result).shape]
        for _, dims in _groups(val(source).shape, val(result).shape):
            if all(isinstance(after[dim], int) for dim in dims):
                for dim in (dim for dim in dims[:-1] if dim and after[dim] >= site.ranks):
                    yield result, Split(dim, Cut.even(after[dim], site.ranks))

    def build(self, local: Local) -> Node:
        return local.call(aten.reshape.default, local.args[0], local.result_shape)


def _groups(one: Sequence[Any], other: Sequence[Any]) -> Iterator[tuple[range, range]]:
    """The shortest runs of dimensions that have the same elements in both shapes."""
    first = second = 0
    for i in (i for i in range(1, len(one) + 1) if size(one[i - 1]) != 1):
        ends = (j for j in range(second + 1, len(other) + 1) if _same_count(one[first:i], other[second:j]))
        if j := next(ends, None):
            yield range(first, i), range(second, j)
            first, second = i, j


def _same_count(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return same([math.prod(one)], [math.prod(other)])


def _carried(layout: Layout, one: Sequence[Any], other: Sequence[Any]) -> Layout | None:
    """A layout of the shape `one` as a layout of the shape `other`, if it is one."""
    if layout is PARTIAL:
        return layout
    if isinstance(layout, Rows):
        return next((Rows(b.stop) for a, b in _groups(one, other) if a.stop == layout.dims), None)
    if not isinstance(layout, Split):
        return None
    for ours, theirs in _groups(one, other):
        sizes, wanted = [size(one[dim]) for dim in ours], [size(other[dim]) for dim in theirs]
        if layout.dim not in ours or not all(isinstance(n, int) for n in (*sizes, *wanted)):
            continue
        if math.prod(sizes) > _LARGEST_GROUP:
            return None
        mask = layout.cut.mask.reshape(
            -1, *(n if dim == layout.dim else 1 for dim, n in zip(ours, sizes, strict=True))
        )
        held = np.broadcast_to(mask, (len(mask), *sizes)).reshape(-1, *wanted)
        for axis, dim in enumerate(theirs, start=1):
            along = np.moveaxis(held, axis, 1).reshape(len(held), wanted[axis - 1], -1)
            if (along == along[:, :, :1]).all():
                return split_by(dim, along[:, :, 0])
    return None
