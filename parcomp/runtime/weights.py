"""The gathered weights of one call, as generated code asks for them."""

import torch

from parcomp.runtime.buffers import gathered_sizes
from parcomp.runtime.shards import Flats, Shards


class Weights:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._in_turn: dict[int, Flats] = {}
        self._held: dict[int, Flats] = {}

    def prefetch(self, unit: int, buffer: int | None = None) -> None:
        """Starts gathering a unit, into a shared buffer or else into memory that is held until `release`."""
        shards = self._shards
        parts = shards.slices[unit]
        sizes = gathered_sizes(shards.storage.units[unit], shards.plan)
        if buffer is None:
            memory = torch.empty(sum(sizes), dtype=shards.compute_dtype, device=shards.device)
        else:
            memory = shards.weight_buffers[buffer][: sum(sizes)]
        wholes = [w if w.numel() else part for w, part in zip(memory.split(sizes), parts, strict=True)]
        (self._held if buffer is None else self._in_turn)[unit] = Flats(*wholes)
        if any(sizes):
            with shards.gather_stream.task(unit):
                for whole, part in zip(wholes, parts, strict=True):
                    if whole is not part:
                        self._gather(whole, part, on_host=shards.on_host and part is parts.trained)

    def wait(self, unit: int) -> Flats:
        """A unit's whole weights, for computation issued from now on."""
        self._shards.gather_stream.wait(unit)
        return self._held[unit] if unit in self._held else self._in_turn[unit]

    def release(self, unit: int) -> None:
        """Frees a unit that was gathered into memory of its own."""
        self._shards.gather_stream.wait(unit)
        del self._held[unit]

    def _gather(self, whole: torch.Tensor, part: torch.Tensor, on_host: bool) -> None:
        route = self._shards.route
        pieces = list(part.chunk(route.stages(len(whole))))
        if on_host or part.dtype != whole.dtype:
            # The cast or upload lands where the in-place collective expects this rank's share.
            pieces, masters = route.pieces(whole), pieces
            self._shards.gather_link.upload(pieces, masters)
        route.gather(whole, pieces)
