"""Values that wait for one call's backward in host memory. Generated code calls this `host`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from parcomp.runtime.pinned import Arena, BlockPool
from parcomp.runtime.streams import SideStream

# Bytes. The GPU's allocator aligns to this, and kernels are chosen by the alignment of their arguments.
_ALIGNMENT = 512


class _View(NamedTuple):
    """An entry of a step's saved list, as a view of the bytes that were copied."""

    entry: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class _Span:
    """The bytes of one storage that a step's entries use."""

    views: list[_View]
    on_host: list[torch.Tensor]
    # Held from the start of a copy until the wait for it, so that the allocator cannot hand it out.
    on_device: torch.Tensor | None

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        assert self.on_device is not None
        return list(zip(self.on_host, self.on_device.split([len(x) for x in self.on_host]), strict=True))


class Offload:
    def __init__(self, pool: BlockPool, stream: SideStream, device: torch.device) -> None:
        self._arena, self._stream, self._device = Arena(pool), stream, device
        self._steps: dict[int, tuple[list[Any], list[_Span]]] = {}

    def offload(self, step: int, saved: list[Any], entries: Sequence[int]) -> None:
        """Starts copying these entries of a step's saved list to the host."""
        by_storage: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        for entry in entries:
            x = saved[entry]
            if not self._can_move(x):
                continue
            if x.numel():
                by_storage[x.untyped_storage().data_ptr()][entry] = x
            else:  # Nothing to copy, but an empty view would keep its storage alive.
                saved[entry] = x.new_empty_strided(x.shape, x.stride())
        spans = [self._span(tensors) for tensors in by_storage.values()]
        self._steps[step] = saved, spans
        with self._stream.task(step):
            for on_host, on_device in (pair for span in spans for pair in span.pairs()):
                on_host.copy_(on_device, non_blocking=True)

    def drop(self, step: int) -> None:
        """Holds later computation until a step's entries are on the host, and frees them on the device."""
        self._stream.wait(step)
        saved, spans = self._steps[step]
        for span in spans:
            span.on_device = None
            for view in span.views:
                saved[view.entry] = None

    def reload(self, step: int) -> None:
        """Starts copying a step's entries back."""
        _, spans = self._steps[step]
        for span in spans:
            span.on_device = torch.empty(sum(map(len, span.on_host)), dtype=torch.uint8, device=self._device)
        with self._stream.task(step):
            for on_host, on_device in (pair for span in spans for pair in span.pairs()):
                on_device.copy_(on_host, non_blocking=True)

    def wait(self, step: int) -> None:
        """Holds later computation until a step's entries are back, and puts them in their list."""
        self._stream.wait(step)
        saved, spans = self._steps.pop(step)
        for span in spans:
            assert span.on_device is not None, f"step {step} was not reloaded"
            storage = span.on_device.untyped_storage()
            for entry, dtype, *layout in span.views:
                saved[entry] = _view_of(storage, dtype, *layout)

    def close(self) -> None:
        """Gives up all memory. Computation must have joined the host stream."""
        self._steps.clear()
        self._arena.close()

    def _can_move(self, x: Any) -> bool:
        """Whether a value is on the device, and its bytes and strides say all there is to it."""
        on_device = isinstance(x, torch.Tensor) and x.device == self._device
        return on_device and x.layout == torch.strided and not (x.is_conj() or x.is_neg())

    def _span(self, tensors: dict[int, torch.Tensor]) -> _Span:
        start = min(int(x.storage_offset()) * x.itemsize for x in tensors.values())
        start -= start % _ALIGNMENT
        nbytes = max(map(_end, tensors.values())) - start
        views = [
            _View(entry, x.dtype, int(x.storage_offset()) - start // x.itemsize, x.shape, x.stride())
            for entry, x in tensors.items()
        ]
        storage = next(iter(tensors.values())).untyped_storage()
        on_host = list(self._arena.reserve(nbytes))
        list(self._arena.reserve(-nbytes % _ALIGNMENT))  # Copies between aligned addresses are faster.
        return _Span(views, on_host, _view_of(storage, torch.uint8, start, (nbytes,), (1,)))


def _end(x: torch.Tensor) -> int:
    """The byte of its storage that follows a tensor's last element."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (int(x.storage_offset()) + reach + 1) * x.itemsize


def _view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
