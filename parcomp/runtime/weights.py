"""The gathered weights of one call, as generated code asks for them."""

from typing import NamedTuple

import torch

from parcomp.kernels.fp8 import FORWARD
from parcomp.runtime.buffers import gathered_sizes
from parcomp.runtime.fp8 import Key, Survey
from parcomp.runtime.links import Link
from parcomp.runtime.profiling import span
from parcomp.runtime.recording import Recording
from parcomp.runtime.routes import Route
from parcomp.runtime.shards import Shards
from parcomp.runtime.turns import about, computing


class InFp8(NamedTuple):
    """A flat buffer that was gathered in fp8. Its vectors are in bf16."""

    matrices: torch.Tensor
    scales: torch.Tensor
    vectors: torch.Tensor


class Gathered(NamedTuple):
    trained: torch.Tensor | InFp8
    frozen: torch.Tensor | InFp8


class Weights:
    def __init__(self, shards: Shards, recording: Recording | None = None) -> None:
        self._shards, self._recording = shards, recording
        self._in_turn: dict[int, Gathered] = {}
        self._held: dict[int, Gathered] = {}
        self._survey: Survey | None = None

    def prefetch(self, unit: int, buffer: int | None = None) -> None:
        """Starts gathering a unit, into a shared buffer or else into memory that is held until `release`."""
        shards = self._shards
        stored, parts = shards.storage.units[unit], shards.slices[unit]
        sizes = gathered_sizes(stored, shards.plan)
        if buffer is not None:
            memory = shards.weight_buffers[buffer][: sum(sizes)]
        elif self._recording and unit in self._recording.what.units:
            memory = self._recording.memory("weights", unit, sum(sizes), shards.compute_dtype)
        else:
            memory = torch.empty(sum(sizes), dtype=shards.compute_dtype, device=shards.device)
        wholes = [w if w.numel() else part for w, part in zip(memory.split(sizes), parts, strict=True)]
        keys = (unit, True), (unit, False)
        found = Gathered(*(map(self._typed, keys, wholes) if shards.surveyor.stretches else wholes))
        (self._held if buffer is None else self._in_turn)[unit] = found
        if any(sizes):
            name = stored.name
            with shards.gather_stream.task(unit), span("gather", name), about(f"the weights of {name}"):
                for trained, whole, part in zip((True, False), found, parts, strict=True):
                    if isinstance(whole, InFp8):
                        self._gather_in_fp8(unit, trained, whole.matrices)
                    elif whole is not part:
                        for x in shards.sections(stored.trained if trained else stored.frozen):
                            self._gather(x.route, whole[x.whole], part[x.own], shards.on_host and trained)

    def wait(self, unit: int) -> Gathered:
        """A unit's whole weights, for computation issued from now on."""
        computing(self._shards.storage.units[unit].name)
        self._shards.gather_stream.wait(unit)
        return self._held[unit] if unit in self._held else self._in_turn[unit]

    def release(self, unit: int) -> None:
        """Frees a unit that was gathered into memory of its own."""
        self._shards.gather_stream.wait(unit)
        del self._held[unit]

    def _gather(self, route: Route, whole: torch.Tensor, part: torch.Tensor, on_host: bool) -> None:
        pieces = list(part.chunk(route.stages(len(whole))))
        if on_host or part.dtype != whole.dtype:
            # The cast or upload lands where the in-place collective expects this rank's share.
            pieces, masters = route.pieces(whole), pieces
            self._shards.gather_link.upload(pieces, masters)
        route.gather(whole, pieces)

    def _typed(self, key: Key, memory: torch.Tensor) -> torch.Tensor | InFp8:
        surveyor = self._shards.surveyor
        # At a call's first gather, which is the same on every rank. It serves backward too.
        survey = self._survey = self._survey or surveyor.survey()
        if (entry := surveyor.table.entries.get(key)) is None:
            return memory
        return InFp8(memory.view(FORWARD), survey.scales[entry.scales], survey.vectors[entry.vectors])

    def _gather_in_fp8(self, unit: int, trained: bool, whole: torch.Tensor) -> None:
        shards = self._shards
        assert self._survey is not None
        link = shards.gather_link if trained else Link()  # Frozen weights are never on the host.
        for source, place, scale in shards.surveyor.stretches[unit, trained]:
            link.upload_in_fp8(whole[place], source, self._survey.scales[scale])
        as_bytes = whole.view(torch.uint8)  # gloo carries no fp8
        shards.route.gather(as_bytes, shards.route.pieces(as_bytes))
