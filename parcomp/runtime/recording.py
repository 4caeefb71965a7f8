"""The CUDA graphs of one call's layers, and a later call's way through them.

The generated `forward` and `backward` run as ever, with every collective and wait, and only a layer's
function is replaced by its graph. So ranks need not agree on replaying. A graph reads and writes fixed
addresses, and each use first checks that it was given what was recorded. If not, the rest of that call
runs the functions.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parcomp.runtime.capture import Graphs
from parcomp.torch_private import pytree

Function = Callable[..., Any]


@dataclass(frozen=True)
class Replayable:
    """The part of a generated module that graphs may stand for."""

    functions: frozenset[str]
    units: frozenset[int]  # that those read or write


@dataclass(frozen=True)
class _Step:
    function: Function
    arguments: Sequence[Any]  # flattened
    copied: frozenset[int]  # the positions whose tensor is a stand-in, filled from what is given
    run: Callable[[], None]
    results: Any


class Recording:
    """It holds every step's arguments and results, so their addresses are never anything else's."""

    def __init__(self, graphs: Graphs, what: Replayable, lasting: Iterable[Tensor]) -> None:
        """`lasting` is memory that never moves: the slices of the weights, and the shared buffers."""
        self.graphs, self.what = graphs, what
        self.steps: list[_Step] = []
        self.is_spoilt = False  # whether a call has strayed from it
        self._own: dict[object, Tensor] = {}
        self._lent: dict[int, list[weakref.ref[Tensor]]] = {}
        self._fixed: set[int] = set()
        self.adopt(lasting)

    def memory(self, kind: str, unit: int, size: int, dtype: torch.dtype) -> Tensor:
        """For one of its units that has no shared buffer: the same in every call."""
        if (kind, unit) not in self._own:
            self._own[kind, unit] = torch.empty(size, dtype=dtype, device=self.graphs.device)
            self.adopt([self._own[kind, unit]])
        return self._own[kind, unit]

    def lend(self, unit: int, parts: Iterable[Tensor]) -> None:
        """Lets these slices of a unit's gradient be `.grad`, until `take_back`."""
        self._lent[unit] = list(map(weakref.ref, parts))

    def take_back(self, unit: int) -> None:
        """Moves the lent slices that anyone still holds, so that the unit's gradient can be written again.

        Every alias of a sharded tensor has the very same local part, so all of them follow.
        """
        if held := [part for ref in self._lent.get(unit, ()) if (part := ref()) is not None]:
            moved = self._own["gradient", unit].clone()
            for part in held:
                part.data = moved[part.storage_offset() :][: len(part)]
        self._lent.pop(unit, None)

    def adopt(self, tensors: Iterable[Any]) -> None:
        self._fixed.update(_address(x) for x in tensors if isinstance(x, Tensor) and x.numel())

    def holds(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and _address(tensor) in self._fixed


class Playback:
    """One call, from its forward to the end of its backward. The first one records."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._position, self._has_strayed = 0, False
        self._module: dict[str, Any] = {}  # forward's
        self._filled: dict[int, tuple[Tensor, Tensor]] = {}  # by a stand-in's id: it, and what it holds

    @contextmanager
    def standing_in(self, module: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A generated module's globals for one pass, with graphs for its layers."""
        self._module = self._module or module
        if module is not self._module:
            # A backward from only some outputs has a module of its own, whose names may mean other layers.
            yield module
            return
        steps = {
            x: functools.partial(self._step, module[x]) for x in self.recording.what.functions & {*module}
        }
        try:
            yield module | steps
        finally:
            self._filled = {}

    def _step(self, function: Function, *arguments: Any) -> Any:
        recording, step = self.recording, None
        if not self._has_strayed:
            if self._position == len(recording.steps):
                step = self._record(function, arguments)
            else:
                step = self._matching(recording.steps[self._position], function, arguments)
        if step is None:
            self._has_strayed = recording.is_spoilt = True
            return function(*arguments)
        self._position += 1
        step.run()
        return _with_new_lists(step.results)  # Backward empties them.

    def _record(self, function: Function, arguments: tuple[Any, ...]) -> _Step | None:
        recording = self.recording
        given, layout = pytree.tree_flatten(arguments)
        assert len(given) == len(list(_flat(arguments))), "only lists and tuples hold a step's tensors"
        copied = [
            i for i, x in enumerate(given) if isinstance(x, Tensor) and x.numel() and not recording.holds(x)
        ]
        if any(
            given[i].layout != torch.strided or given[i].device != recording.graphs.device for i in copied
        ):
            return None
        try:
            fixed = [self._stand_in(x) if i in copied else x for i, x in enumerate(given)]
            run, results = recording.graphs.capture(lambda: function(*pytree.tree_unflatten(fixed, layout)))
        except torch.OutOfMemoryError:
            return None
        recording.adopt([*pytree.tree_leaves(results), *(fixed[i] for i in copied)])
        recording.steps.append(_Step(function, fixed, frozenset(copied), run, results))
        return recording.steps[-1]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """Layers that are given one tensor share its stand-in."""
        for stand_in, source in self._filled.values():
            if source is tensor:
                return stand_in
        stand_in = tensor.clone(memory_format=torch.contiguous_format)
        self._filled[id(stand_in)] = stand_in, tensor
        return stand_in

    def _matching(self, step: _Step, function: Function, arguments: tuple[Any, ...]) -> _Step | None:
        given = list(_flat(arguments))
        if function is not step.function or len(given) != len(step.arguments):
            return None
        for position, (x, recorded) in enumerate(zip(given, step.arguments, strict=True)):
            if x is not recorded and not (self._fill if position in step.copied else _is_same)(recorded, x):
                return None
        return step

    def _fill(self, stand_in: Tensor, tensor: Any) -> bool:
        if id(stand_in) in self._filled:
            return self._filled[id(stand_in)][1] is tensor
        if not isinstance(tensor, Tensor) or _type(tensor) != _type(stand_in):
            return False
        self._filled[id(stand_in)] = stand_in.copy_(tensor), tensor
        return True


def _is_same(recorded: Any, given: Any) -> bool:
    if not isinstance(recorded, Tensor) or not isinstance(given, Tensor):
        return type(recorded) is type(given) and recorded == given
    if _type(given) != _type(recorded):
        return False
    return not given.numel() or (given.data_ptr(), given.stride()) == (recorded.data_ptr(), recorded.stride())


def _type(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    """What `tree_leaves` gives for lists and tuples, in a tenth of its time."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flat(value)
        else:
            yield value


def _with_new_lists(results: Any) -> Any:
    if isinstance(results, tuple):
        return tuple(map(_with_new_lists, results))
    return list(results) if isinstance(results, list) else results
