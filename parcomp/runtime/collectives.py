"""The collectives that parcomp issues, with the differences between torch versions and back ends hidden.

Each runs on the current stream. A group of None is this rank alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from parcomp.runtime import watchdog
from parcomp.runtime.waits import timed

Group = dist.ProcessGroup | None
Parcel = tuple[int, torch.Tensor]  # a rank of the group, and a dense tensor

_VISITING_BYTES = 2**25


@timed
def all_gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Fills `whole` with every rank's part. `part` may be this rank's slice of `whole`."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    _issue("all-gather", group, gather, whole, part)


@timed
def all_to_all(received: torch.Tensor, sent: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Sends each rank its equal slice of `sent`, and fills `received` with theirs."""
    _issue("all-to-all", group, dist.all_to_all_single, received, sent)


@timed
def all_to_all_uneven(
    received: torch.Tensor,
    sent: torch.Tensor,
    incoming: list[int],
    outgoing: list[int],
    group: dist.ProcessGroup,
) -> None:
    """The same with so many rows from each rank, and for each. Any of those may be none."""
    _issue("all-to-all", group, dist.all_to_all_single, received, sent, incoming, outgoing)


@timed
def reduce_scatter_mean(part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Fills `part` with this rank's slice of the mean of `whole`. `part` may be that slice of `whole`."""
    if _averages(group):
        _issue("reduce-scatter", group, _reduce_scatter(), part, whole, op=dist.ReduceOp.AVG)
    else:
        total = torch.empty_like(part)
        reduce_scatter_sum(total, whole, group)
        torch.div(total, group.size(), out=part)


@timed
def reduce_scatter_sum(part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    _issue("reduce-scatter", group, _reduce_scatter(), part, whole)


@timed
def all_reduce_mean(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    if _averages(group):
        _issue("all-reduce", group, dist.all_reduce, tensor, op=dist.ReduceOp.AVG)
    else:
        _issue("all-reduce", group, dist.all_reduce, tensor)
        tensor.div_(group.size())


@timed
def all_reduce_sum(tensor: torch.Tensor, group: Group) -> None:
    if group is not None:
        _issue("all-reduce", group, dist.all_reduce, tensor)


@timed
def all_reduce_max(tensor: torch.Tensor, group: Group) -> None:
    if group is not None:
        _issue("all-reduce", group, dist.all_reduce, tensor, op=dist.ReduceOp.MAX)


@timed
def all_reduce_sum_on(device: torch.device | None, flat: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Of a tensor that may be on the host, where NCCL cannot reach it. It visits `device` in parts."""
    if device in (None, flat.device):
        _issue("all-reduce", group, dist.all_reduce, flat)
        return
    for part in flat.split(_VISITING_BYTES // flat.itemsize):
        visitor = part.to(device)
        _issue("all-reduce", group, dist.all_reduce, visitor)
        part.copy_(visitor)
        del visitor


@timed
def broadcast_from_first(tensor: torch.Tensor, group: Group, first: int = 0) -> None:
    if group is not None:
        _issue("broadcast", group, dist.broadcast, _as_bytes(tensor), group_src=first)


@timed
def send_and_receive(sent: Sequence[Parcel], received: Sequence[Parcel], group: dist.ProcessGroup) -> None:
    """All at once, so that two ranks may each send to the other. Both list a pair's tensors in one order."""
    operations = [
        dist.P2POp(operation, _as_bytes(tensor), dist.get_global_rank(group, peer), group)
        for operation, parcels in ((dist.isend, sent), (dist.irecv, received))
        for peer, tensor in parcels
        if tensor.numel()
    ]

    def exchange(group: dist.ProcessGroup) -> None:
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    if operations:
        _issue("exchange", group, exchange, peers=sorted({operation.peer for operation in operations}))


def _issue(
    kind: str,
    group: dist.ProcessGroup,
    call: Callable[..., object],
    *args: Any,
    peers: Sequence[int] | None = None,
    **options: Any,
) -> None:
    """With an entry in the journal, for the watchdog."""
    if (dog := watchdog.current()) is None:
        call(*args, group=group, **options)
        return
    if dog.has_failed:
        dog.check()
    entry = dog.journal.open(kind, group, peers)
    try:
        call(*args, group=group, **options)
    except RuntimeError as error:
        raise dog.lost(entry, error) from error
    finally:
        dog.journal.close(entry)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """No back end carries every dtype."""
    assert tensor.is_contiguous()  # which a single element is, whatever its strides
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _reduce_scatter() -> Callable[..., object]:
    return getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _averages(group: dist.ProcessGroup) -> bool:
    """Whether the back end divides inside the collective. The stand-in for NCCL is treated as NCCL."""
    return dist.get_backend(group) in ("nccl", "fake")
