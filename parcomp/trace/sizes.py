"""Turns what torch would silently assume of a computed size, such as `seq // 8`, into a condition.

torch takes a size that varies not to be 1, even where it is: it would neither squeeze it nor broadcast it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from parcomp.torch_private import fake_rules, pytree, shape_config, slice_index

_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__, torch.Tensor.select, torch.select)


def decide_signs(func: Any, arguments: Any) -> None:
    """An index such as `seq - 2` counts from the end if it is negative."""
    if func in _INDEXING:
        for index in pytree.tree_leaves(arguments):
            if isinstance(index, torch.SymInt) and index.node.hint is not None:
                bool(index >= 0)


@contextmanager
def sized_slices() -> Iterator[None]:
    """How a slice's bounds fall in the traced call becomes a condition of the trace.

    torch would take the size of `x[:, : seq - 2]` to depend on data, and not see that of `x[:, 1:2]` to be 1.
    """
    operator = torch.ops.aten.slice.Tensor
    rule = fake_rules[operator]

    def decided(
        mode: Any, func: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
    ) -> Any:
        if not (span := _span(x.size(dim), start, end, step)):
            return rule(mode, func, x, dim, start, end, step)
        sizes, strides = list(x.shape), list(x.stride())
        offset = x.storage_offset() + span[0] * strides[dim]
        sizes[dim], strides[dim] = span[1], strides[dim] * step
        return x.as_strided(sizes, strides, offset)

    fake_rules[operator] = decided
    try:
        yield
    finally:
        fake_rules[operator] = rule


def _span(size: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any] | None:
    """Where a slice starts and how many it takes. None if that depends on data, or the step is not valid."""
    with shape_config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        is_open = end is None or (isinstance(end, int) and end == sys.maxsize)
        first = 0 if start is None else slice_index(size, start)
        last = size if is_open else slice_index(size, end)
        if first is None or last is None or not guard_or_false(step > 0):
            return None
        if guard_or_false(last >= first):
            return first, (last - first + step - 1) // step
        return (first, 0) if guard_or_false(last < first) else None


def with_plain_ones(result: Any) -> Any:
    """A call's result, where each size that is 1 in this trace is the number 1."""
    if not any(_hidden_ones(x) for x in pytree.tree_leaves(result)):
        return result
    return pytree.tree_map_only(torch.Tensor, _plain, result)


def _hidden_ones(x: Any) -> list[int]:
    sizes: Any = x.shape if isinstance(x, torch.Tensor) else ()
    varying = ((dim, n.node) for dim, n in enumerate(sizes) if isinstance(n, torch.SymInt))
    return [dim for dim, n in varying if n.hint == 1 and n.expr.free_symbols]


def _plain(x: torch.Tensor) -> torch.Tensor:
    for dim in _hidden_ones(x):
        bool(x.shape[dim] == 1)
        x = torch.ops.aten.slice.Tensor(x, dim, 0, 1)
    return x
