"""One process plays rank 0 of a large world, and local copies stand in for its collectives.

torch's fake process group would leave a reduce-scatter's result unwritten, and launch a copy for every rank
of a gather. Its all-reduce, which leaves rank 0's values as they are, serves as it stands.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.errors import ParcompError

# The first two have two names each, of which a version of torch has one or both.
_REPLACED = {
    "all_gather_single": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "batch_isend_irecv": "send_and_receive",
    "broadcast": "broadcast",
}
_PLAIN_BYTE = 0x3F  # Repeated, it is about 0.75 in fp32 and in bf16.


class Wire:
    """Every rank is taken to hold what rank 0 holds. Nothing here allocates memory."""

    def __init__(self) -> None:
        self._sent: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """Memory on the device that a real rank would not hold."""
        return 0

    @torch.no_grad()
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        whole, part = output_tensor.view(-1), input_tensor.view(-1)
        _copy(whole[: len(part)], part)
        repeat_start(whole, len(part))

    @torch.no_grad()
    def reduce_scatter(self, output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
        _copy(output.view(-1), input.view(-1)[: output.numel()])

    @torch.no_grad()
    def all_to_all(self, output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
        _copy(output, input)

    def broadcast(self, tensor: Tensor, *_: Any, group_src: int = 0, **__: Any) -> None:
        """Of bytes. What another stage would send, such as the loss, is made up."""
        if group_src:
            tensor.fill_(_PLAIN_BYTE)

    def send_and_receive(self, operations: list[dist.P2POp]) -> list[Any]:
        """What arrives is the last tensor of its size that was sent, or zeros."""
        for operation in operations:
            if operation.op is dist.isend:
                self._sent[len(operation.tensor)] = operation.tensor
            elif (echo := self._sent.get(len(operation.tensor))) is not None:
                operation.tensor.copy_(echo)
            else:
                operation.tensor.zero_()
        return []


@contextmanager
def fake_world(ranks: int) -> Iterator[None]:
    if dist.is_initialized():
        raise ParcompError("this process belongs to a job already, so it cannot play a rank of another.")
    dist.init_process_group("fake", rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def standing_in(wire: Wire) -> Iterator[None]:
    """Replaces torch.distributed's collectives that move data, and its all-reduce if the wire has one."""
    names = _REPLACED | ({"all_reduce": "all_reduce"} if hasattr(wire, "all_reduce") else {})
    real = {name: getattr(dist, name) for name in names if hasattr(dist, name)}
    vars(dist).update({name: getattr(wire, names[name]) for name in real})
    try:
        yield
    finally:
        vars(dist).update(real)


def repeat_start(flat: Tensor, period: int) -> None:
    """Repeats a flat tensor's first `period` elements to its end."""
    if not 0 < period < len(flat):
        return
    count, rest = divmod(len(flat), period)
    rows = flat[: count * period].view(count, period)
    # A broadcasting copy moves one element at a time, so it reaches the memory's speed only with wide ones.
    if all(n * flat.itemsize % 8 == 0 for n in (period, flat.storage_offset())):
        rows = rows.view(torch.int64)
    rows[1:].copy_(rows[:1])
    if rest:
        flat[-rest:].copy_(flat[:rest])


def _copy(into: Tensor, source: Tensor) -> None:
    if into.data_ptr() != source.data_ptr():
        into.copy_(source)
