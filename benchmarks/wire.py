"""The stand-in wire on which contenders are compared: each collective costs every one of them the same copy.

A gather copies a prebuilt bf16 source over its whole output. Each side's source holds the same weights in
that side's own layout, so both compute with the same, realistic, values. Tiling the local shard would not
do: the two sides shard differently, and would gather different models.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.measure.wire import Wire

#: Lays out the weights that are gathered together as the flat buffer that their gather produces.
Layout = Callable[[Sequence[Tensor], int], Tensor]


def by_rank(weights: Sequence[Tensor], ranks: int) -> Tensor:
    """FSDP2's layout: rank 0's rows of every parameter, then rank 1's, and so on."""
    if any(len(weight) % ranks for weight in weights):
        raise ValueError(f"the stand-in wire needs every parameter's rows to divide among {ranks} ranks")
    return torch.cat([weight.view(ranks, -1) for weight in weights], dim=1).flatten()


def by_parameter(weights: Sequence[Tensor], ranks: int) -> Tensor:
    """parcomp's layout: whole matrices in the model's order, then the vectors."""
    return torch.cat([weight.flatten() for weight in sorted(weights, key=lambda weight: -weight.dim())])


class SeededWire(Wire):
    def __init__(self, weights: dict[str, Tensor], layout: Layout) -> None:
        units = (("model.embed_tokens.",), ("model.layers.0.",), ("model.norm.", "lm_head."))
        self._unclaimed = [
            layout([w.bfloat16() for n, w in weights.items() if n.startswith(unit)], dist.get_world_size())
            for unit in units
        ]
        self._sources: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for source in (*self._sources.values(), *self._unclaimed))

    @torch.no_grad()
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output, shard = output_tensor.view(-1), input_tensor.view(-1)
        if output.dtype != torch.bfloat16:  # not weights
            super().all_gather(output, shard)
            return
        if len(output) not in self._sources:
            self._sources[len(output)] = self._claim(len(output), shard)
        output.copy_(self._sources[len(output)])

    @torch.no_grad()
    def reduce_scatter(self, output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
        # The last slice, because the output may be the first, and a copy onto itself would cost nothing.
        output.view(-1).copy_(input.view(-1)[-output.numel() :])

    def _claim(self, size: int, shard: Tensor) -> Tensor:
        """The source that starts with rank 0's shard, padded to `size`. Runs in the first step only."""
        for index, source in enumerate(self._unclaimed):
            if len(shard) <= len(source) <= size and torch.equal(source[: len(shard)], shard):
                # Every vector is a norm weight of ones, so however they are aligned, this covers them.
                padded = torch.nn.functional.pad(source, (0, size - len(source)), value=1.0)
                if padded.is_cuda:  # The source belongs to another stream, which may reuse it once freed.
                    torch.cuda.synchronize()
                del self._unclaimed[index]
                return padded
        raise RuntimeError(
            f"a gather of {size} elements matches neither the embedding, a layer nor the head "
            f"(unclaimed sizes: {[len(source) for source in self._unclaimed]}); "
            "the layouts in benchmarks/wire.py must follow the contender's"
        )
