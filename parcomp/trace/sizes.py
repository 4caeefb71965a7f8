"""Turns what torch would silently assume of a computed size, such as `seq // 8`, into a condition.

torch takes a size that varies not to be 1, even where it is: it would neither squeeze it nor broadcast it.
"""

from typing import Any

import torch

from parcomp.torch_private import pytree

_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__, torch.Tensor.select, torch.select)


def decide_signs(func: Any, arguments: Any) -> None:
    """An index such as `seq - 2` counts from the end if it is negative."""
    if func in _INDEXING:
        for index in pytree.tree_leaves(arguments):
            if isinstance(index, torch.SymInt) and index.node.hint is not None:
                bool(index >= 0)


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
