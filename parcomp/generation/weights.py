"""Whole weights for eager code. The units that fit are gathered once, and the others whenever they are read.

Ranks read units in any order and finish at any time, so every gather is first agreed on: each rank bids the
unit that it needs, and the lowest is gathered by all. A rank that is ahead thus waits for the others, and
soon one gather serves them all. A finished rank bids above every unit, and a failed one below.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from parcomp.errors import ParcompError
from parcomp.runtime import collectives
from parcomp.runtime.boxes import paste
from parcomp.runtime.meeting import job_timeout
from parcomp.runtime.sharded import ShardedTensor
from parcomp.runtime.shards import Shards
from parcomp.runtime.storage import ALIGNMENT
from parcomp.torch_private import OpOverload, disabled_torch_function, make_wrapper_subclass, pytree

_FAILED = -1
# Finished ranks wait in a collective, and one that outlasts the timeout ends the job.
_LONGEST_SILENCE_S = 30.0


class _Abandoned(BaseException):
    """Another rank has failed. No `except Exception` in a model or a streamer may swallow that."""


class _Unit:
    """Those of a unit's parameters that need gathering or casting, end to end in one flat tensor."""

    def __init__(self, parameters: dict[str, ShardedTensor]) -> None:
        self.parameters, self.size = parameters, 0
        self._offsets: dict[str, int] = {}
        for name, parameter in parameters.items():
            self._offsets[name] = self.size
            self.size += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT

    def view(self, name: str, flat: Tensor) -> Tensor:
        parameter, at = self.parameters[name], self._offsets[name]
        return flat[at : at + parameter.numel()].view(parameter.shape)

    def gather(self, flat: Tensor, group: collectives.Group) -> None:
        flat = flat[: self.size]
        try:
            flat.zero_()
            for name, parameter in self.parameters.items():
                paste(self.view(name, flat), parameter.ownership.counted, parameter.local)
        finally:  # The others are in this collective, whatever happened here.
            # Each element is zero on all ranks but one, so a sum of whole numbers keeps its bits.
            collectives.all_reduce_sum(flat.view(torch.int32), group)


class WholeWeights:
    def __init__(self, shards: Shards, room: int) -> None:
        """Collective: ranks keep what fits in the least `room` of any, in bytes."""
        self._shards, self._world = shards, shards.mesh.world
        self._units: list[_Unit] = []
        self._at_hand: dict[str, Tensor] = {}
        for unit in shards.storage.units:
            needed: dict[str, ShardedTensor] = {}
            for slot in (*unit.trained.slots, *unit.frozen.slots):
                parameter = shards.parameters[slot.name]
                assert isinstance(parameter, ShardedTensor)
                is_usable = (parameter.dtype, parameter.device) == (shards.compute_dtype, shards.device)
                if is_usable and parameter.ownership.group is None:
                    self._at_hand[slot.name] = parameter.local.view(parameter.shape)
                else:
                    needed[slot.name] = parameter
            self._units += [_Unit(needed)] if needed else []
        sizes = [unit.size for unit in self._units]
        self._streamed = streamed_count(
            sizes, self._lowest(min(room, 2**62)) // shards.compute_dtype.itemsize
        )
        self._largest_streamed = max(sizes[: self._streamed], default=0)
        self._needing_none, self._finished = len(self._units), len(self._units) + 1
        self._last_bid = time.monotonic()
        self._held: tuple[int, Tensor] | None = None
        self._kept: list[nn.Parameter] = []
        self._is_over = False

    def gather(self) -> dict[str, nn.Parameter]:
        """A stand-in for each parameter. Call it first thing in `serving`."""
        kept = self._units[self._streamed :]
        flats = [self._empty(unit.size) for unit in kept]
        self._bid(self._finished)  # Nobody gathers unless all had the memory.
        wholes = dict(self._at_hand)
        for unit, flat in zip(kept, flats, strict=True):
            unit.gather(flat, self._shards.mesh.model_group)
            wholes |= {name: unit.view(name, flat) for name in unit.parameters}
            self._bid(self._finished)
        found = {name: nn.Parameter(whole, requires_grad=False) for name, whole in wholes.items()}
        self._kept = list(found.values())
        for index, unit in enumerate(self._units[: self._streamed]):
            for name, parameter in unit.parameters.items():
                read = functools.partial(self._read, index, name)
                found[name] = Streamed.parameter(name, parameter.shape, self._shards, read)
        return found

    @contextmanager
    def serving(self) -> Iterator[None]:
        """After the block, serves the other ranks until all have finished.

        Where any rank raises, all leave at their next bid, and only that rank raises: tell the others.
        """
        try:
            with suppress(_Abandoned):
                yield
                while self._take_turn(self._finished) != self._finished:
                    pass
        except Exception:
            self._held = None
            if not self._is_over:
                self._lowest(_FAILED)
            raise
        finally:
            self._is_over = True

    def check_in(self, *_: Any) -> None:
        """A forward pre-hook. A rank that has all the weights it needs still bids now and then."""
        if time.monotonic() - self._last_bid > min(_LONGEST_SILENCE_S, job_timeout() / 4):
            self._take_turn(self._needing_none)

    def free(self) -> None:
        """At once: a twin's cycles, or a traceback, would keep the weights for long."""
        for parameter in self._kept:
            parameter.data = parameter.new_empty(0)
        self._held, self._kept = None, []

    def _read(self, index: int, name: str) -> Tensor:
        while self._held is None or self._held[0] != index:
            self._take_turn(index)
        return self._units[index].view(name, self._held[1])

    def _take_turn(self, wanted: int) -> int:
        # New memory, since a view of the last unit may live on; and before the bid, since this can fail.
        self._held = None
        flat = self._empty(self._largest_streamed)
        if (chosen := self._bid(wanted)) < len(self._units):
            self._units[chosen].gather(flat, self._shards.mesh.model_group)
            self._held = chosen, flat
        return chosen

    def _bid(self, wanted: int) -> int:
        if self._is_over:
            raise ParcompError("a weight that generate gathered was read after generate had ended")
        if (chosen := self._lowest(wanted)) == _FAILED:
            self._is_over = True
            raise _Abandoned
        self._last_bid = time.monotonic()
        return chosen

    def _lowest(self, number: int) -> int:
        if self._world.group is None:
            return number
        negated = torch.full((1,), -number, device=self._world.device)
        collectives.all_reduce_max(negated, self._world.group)
        return -int(negated)

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self._shards.compute_dtype, device=self._shards.device)


def streamed_count(sizes: list[int], room: int) -> int:
    """How many units, from the first, must take turns. The last stay, as an encoder is read only once."""
    fitting = (n for n in range(len(sizes)) if max(sizes[:n], default=0) + sum(sizes[n:]) <= room)
    return next(fitting, len(sizes))


class Streamed(Tensor):
    """A weight with a shape and a dtype, whose values are fetched by each operator that reads them."""

    label: str
    read: Callable[[], Tensor]

    __torch_function__ = disabled_torch_function

    @classmethod
    def parameter(cls, label: str, shape: torch.Size, shards: Shards, read: Callable[[], Tensor]) -> Any:
        self = make_wrapper_subclass(cls, shape, dtype=shards.compute_dtype, device=shards.device)
        # The flag makes it an instance of nn.Parameter.
        vars(self).update(label=label, read=read, _is_param=True)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda weight: weight.read(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.label}, gathered when it is read>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ParcompError(
            f"the model reads the memory of {self.label} past torch's operators, and it did not fit to stay "
            "gathered. Pass generate a larger gather_memory."
        )

    data_ptr = untyped_storage = numpy = __dlpack__ = _refuse
