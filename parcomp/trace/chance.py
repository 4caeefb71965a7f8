"""Decides a branch on a random number that can go only one way, such as `torch.rand([]) < 0.0`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Certainties:
    """Follows a draw from [0, 1) to its comparison with a number, and that to the branch."""

    def __init__(self) -> None:
        # By id, each with the tensor itself so that no other takes the id. A draw's answer is None.
        self._known: dict[int, tuple[Tensor, bool | None]] = {}

    def answer(self, condition: Tensor) -> bool | None:
        return self._known.get(id(condition), (None, None))[1]

    def note(self, func: Callable[..., Any], args: Any, tensors: Sequence[Tensor], result: Any) -> None:
        """Takes each call that the model makes, with all the tensors that it was given."""
        is_of_draw = len(args) == 2 and id(args[0]) in self._known and self.answer(args[0]) is None
        # Any call may write to what it is given, or make a view through which a later one does.
        for tensor in tensors:
            self._known.pop(id(tensor), None)
        if func is torch.rand and not tensors and all(type(n) is int and n == 1 for n in result.shape):
            self._known[id(result)] = result, None
        elif is_of_draw and type(args[1]) in (int, float):
            answer = _compare(getattr(func, "__name__", "").removeprefix("__").removesuffix("__"), args[1])
            if answer is not None:
                self._known[id(result)] = result, answer


def _compare(name: str, bound: float) -> bool | None:
    if bound >= 1:
        return {"lt": True, "le": True, "gt": False, "ge": False}.get(name)
    return {"lt": False, "ge": True}.get(name) if bound <= 0 else None
