"""The stand-in wire on which contenders are compared: each collective costs every one of them the same copy.

A gather copies a prebuilt source over its whole output. Each side's source holds the same weights in that
side's own layout and format, so both compute with the same, realistic, values. Tiling the local shard would
not do: the two sides shard differently, and would gather different models.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.measure.wire import Wire, standing_in

#: Lays out the weights that are gathered together as the flat buffer that their gather produces.
Layout = Callable[[Sequence[Tensor], int], Tensor]
#: Is told an operation and the bytes of its whole buffer, and surrounds the copy.
Hold = Callable[[str, int], AbstractContextManager[None]]

_UNITS = (("model.embed_tokens.",), ("model.layers.0.",), ("model.norm.", "lm_head."))
_FP8 = torch.float8_e4m3fn
# Rounding to fp8 leaves a cosine of 0.9996 with the weights, and other weights have next to none.
_ALIKE = 0.99


def by_rank(weights: Sequence[Tensor], ranks: int) -> Tensor:
    """FSDP2's layout: rank 0's rows of every parameter, then rank 1's, and so on."""
    if any(len(weight) % ranks for weight in weights):
        raise ValueError(f"the stand-in wire needs every parameter's rows to divide among {ranks} ranks")
    return torch.cat([weight.view(ranks, -1) for weight in weights], dim=1).flatten()


def by_parameter(weights: Sequence[Tensor], ranks: int) -> Tensor:
    """parcomp's layout: whole matrices in the model's order, then the vectors."""
    return torch.cat([weight.flatten() for weight in sorted(weights, key=lambda weight: -weight.dim())])


class SeededWire(Wire):
    """Until it is seeded, every rank is taken to hold what rank 0 holds."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.hold: Hold | None = None
        self._layout = layout
        self._unclaimed: list[list[Tensor]] | None = None
        self._sources: dict[tuple[int, torch.dtype], Tensor] = {}

    def seed(self, weights: dict[str, Tensor]) -> None:
        self._unclaimed = [[w.bfloat16() for n, w in weights.items() if n.startswith(x)] for x in _UNITS]

    @property
    def nbytes(self) -> int:
        unclaimed = (weight for unit in self._unclaimed or () for weight in unit)
        return sum(source.nbytes for source in (*self._sources.values(), *unclaimed))

    @contextmanager
    def installed(self) -> Iterator[None]:
        with standing_in(self), patch.object(dist, "all_reduce", self.all_reduce):
            yield

    @torch.no_grad()
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output, shard = output_tensor.view(-1), input_tensor.view(-1)
        if self._unclaimed is None or not (output.dtype == torch.bfloat16 or output.itemsize == 1):
            super().all_gather(output, shard)  # not weights
            return
        if output.itemsize == 1:
            output = output.view(torch.uint8)
        if (key := (len(output), output.dtype)) not in self._sources:
            self._sources[key] = self._claim(len(output), shard)
        with self.hold("all_gather", output.nbytes) if self.hold else nullcontext():
            output.copy_(self._sources[key])

    @torch.no_grad()
    def reduce_scatter(self, output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
        with self.hold("reduce_scatter", input.nbytes) if self.hold else nullcontext():
            # The last slice, because the output may be the first, and a copy onto itself would cost nothing.
            output.view(-1).copy_(input.view(-1)[-output.numel() :])

    @torch.no_grad()
    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM, *_: Any, **__: Any) -> None:
        """Under fp8, ranks share the fp32 magnitudes of matrices and the values of vectors as a maximum.

        Rank 0 owns few of them. One is what every norm holds, and a valid bound for every matrix.
        """
        if op == dist.ReduceOp.MAX and self._unclaimed is not None and tensor.itemsize == 4:
            tensor.view(torch.float32).clamp_(min=1.0)

    def _claim(self, size: int, shard: Tensor) -> Tensor:
        """The source that starts with rank 0's shard, at `size` elements. Runs in the first step only."""
        assert self._unclaimed is not None
        for index, unit in enumerate(self._unclaimed):
            source = (self._in_fp8 if shard.itemsize == 1 else self._in_bf16)(unit, size, shard)
            if source is not None:
                if source.is_cuda:  # The weights belong to another stream, which may reuse them once freed.
                    torch.cuda.synchronize()
                del self._unclaimed[index]
                return source
        raise RuntimeError(
            f"a gather of {size} elements of {shard.dtype} matches neither the embedding, a layer nor the "
            "head; the layouts in benchmarks/wire.py must follow the contender's"
        )

    def _in_bf16(self, unit: list[Tensor], size: int, shard: Tensor) -> Tensor | None:
        if not len(shard) <= sum(weight.numel() for weight in unit) <= size:
            return None
        source = self._layout(unit, dist.get_world_size())
        # Every vector is a norm weight of ones, so however they are aligned, this covers them.
        padded = torch.nn.functional.pad(source, (0, size - len(source)), value=1.0)
        return padded if torch.equal(source[: len(shard)], shard) else None

    def _in_fp8(self, unit: list[Tensor], size: int, shard: Tensor) -> Tensor | None:
        """All matrices have one largest magnitude, and so one scale. Rank 0's own bytes show which."""
        ranks = dist.get_world_size()
        first = next(weight for weight in unit if weight.dim() > 1).flatten()
        count = min(len(first) // ranks, len(shard))
        known, sent = first[:count].float(), shard[:count].view(_FP8).float()
        if not torch.cosine_similarity(known, sent, dim=0) > _ALIKE:
            return None
        scale, top = sent.dot(known) / known.dot(known), torch.finfo(_FP8).max
        encoded = [(w.float() * scale).clamp_(-top, top).to(_FP8) if w.dim() > 1 else w for w in unit]
        source = self._layout([weight.view(torch.uint8) for weight in encoded], ranks)
        # A side that sends its vectors some other way leaves them less room here, and never reads it.
        return torch.nn.functional.pad(source, (0, size - len(source)))
