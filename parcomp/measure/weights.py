"""The stand-in wire of a rehearsal, which makes up the weights that other ranks would send.

Zeros and NaNs draw less power than real values, so a GPU would compute faster with them.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcomp.measure.wire import Wire, repeat_start
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime.buffers import DTYPES, gathered_sizes
from parcomp.runtime.fp8 import table_of
from parcomp.runtime.mesh import CONTEXT
from parcomp.runtime.storage import Flat, Slot, Storage
from parcomp.trace.initialise import Initialiser

# A period is this many elements times a prime, so that no two rows of a matrix start at one place in it.
_GRAIN = 8
# It then stays in the GPU's cache, and a gather only writes.
_LARGEST_PRIME = 65537


class WeightWire(Wire):
    """A gather of weights repeats the start of rank 0's own slice, which is part of a freshly drawn matrix.

    A flat buffer ends in its vectors, such as norms and biases. They get their true initial values, without
    which activations would have the wrong scale. A buffer that still holds such weights is not written again.
    """

    def __init__(self, model: nn.Module, storage: Storage, plan: Plan, device: torch.device) -> None:
        """The model is not compiled yet."""
        super().__init__()
        self._tp = settled(plan.tp)
        # By where they end in a unit's buffer, which the last chunk of a hierarchical gather shows too.
        flats = (
            dict(sorted(_ends(storage, plan), key=lambda x: len(_vectors(x[1])))) if plan.shard != 1 else {}
        )
        self._table = table = table_of(storage)
        in_fp8 = [entry.flat for entry in table.entries.values()]
        values = _initial(model, [s.name for x in (*flats.values(), *in_fp8) for s in _vectors(x)], device)
        self._vectors = torch.zeros(table.size - table.magnitudes, device=device)
        for flat, _, place in table.entries.values():
            self._vectors[place] = _tail(flat, values)[: place.stop - place.start]
        self._tails = {end: _tail(x, values).to(device, DTYPES[plan.precision]) for end, x in flats.items()}
        self._periods: dict[int, int] = {}
        self._written: WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int, int]]]
        self._written = WeakKeyDictionary()
        self._of_weights: dict[dist.ProcessGroup, bool] = {}

    @property
    def nbytes(self) -> int:
        return self._vectors.nbytes + sum(tail.nbytes for tail in self._tails.values())

    @torch.no_grad()
    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM, **options: Any) -> None:
        """Of fp8's table. Every matrix repeats a slice of rank 0's, so one magnitude serves them all."""
        if (
            op == dist.ReduceOp.MAX
            and len(tensor) == self._table.size
            and self._gathers_weights(options["group"])
        ):
            magnitudes = tensor[: self._table.magnitudes]
            magnitudes.copy_(magnitudes.max())
            tensor[self._table.magnitudes :].view(torch.float32).copy_(self._vectors)

    @torch.no_grad()
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **options: Any) -> None:
        whole, part, group = output_tensor, input_tensor, options["group"]
        if not self._gathers_weights(group):
            return super().all_gather(whole, part)
        start = int(whole.storage_offset()) * whole.itemsize
        stop, written = start + whole.nbytes, self._written.setdefault(whole.untyped_storage(), set())
        if (id(group), start, stop) in written:
            return None
        written -= {
            (by, low, high) for by, low, high in written if by == id(group) and low < stop and start < high
        }
        written.add((id(group), start, stop))

        period = self._period(len(part))
        if whole.data_ptr() != part.data_ptr():
            whole[:period].copy_(part[:period])
        repeat_start(whole, period)
        if whole.is_floating_point() and (count := min(len(self._tails.get(stop, ())), len(whole))):
            whole[-count:].copy_(self._tails[stop][-count:])
        return None

    def _gathers_weights(self, group: dist.ProcessGroup) -> bool:
        """The others that gather are tensor-parallel ranks, which are neighbours, and context's groups."""
        if group not in self._of_weights:
            self._of_weights[group] = (
                group.group_desc != CONTEXT and dist.get_global_rank(group, 1) >= self._tp
            )
        return self._of_weights[group]

    def _period(self, size: int) -> int:
        if size not in self._periods:
            most = min(size // _GRAIN, _LARGEST_PRIME)
            self._periods[size] = _GRAIN * int(sympy.prevprime(most + 1)) if most > 1 else size
        return self._periods[size]


def _ends(storage: Storage, plan: Plan) -> Iterator[tuple[int, Flat]]:
    """In bytes. A flat buffer that is gathered in fp8 gets its vectors another way."""
    for unit in storage.units:
        trained, frozen = (n * DTYPES[plan.precision].itemsize for n in gathered_sizes(unit, plan))
        ends = (trained, unit.trained), (trained + frozen, unit.frozen)
        yield from ((end, flat) for end, flat in ends if flat.vectors_at is None)


def _vectors(flat: Flat) -> list[Slot]:
    """Those that follow the last matrix."""
    last = max((slot.offset for slot in flat.slots if len(slot.shape) > 1), default=-1)
    return [slot for slot in flat.slots if slot.offset > last]


def _initial(model: nn.Module, names: list[str], device: torch.device) -> dict[str, Tensor]:
    values = {name: model.get_parameter(name).detach() for name in names}
    blank = [name for name, value in values.items() if value.is_meta]
    return values | (Initialiser(model, device).values(blank, seed=0) if blank else {})


def _tail(flat: Flat, values: Mapping[str, Tensor]) -> Tensor:
    """A flat buffer from its first vector on. A vector that is split gives its first values."""
    slots = _vectors(flat)
    start = min((slot.offset for slot in slots), default=flat.size)
    tail = torch.zeros(flat.size - start)
    for slot in slots:
        tail[slot.offset - start : slot.stop - start] = values[slot.name].flatten()[: slot.stop - slot.offset]
    return tail
