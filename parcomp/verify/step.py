"""One data rank's calls and backward passes, made alike by the reference and by the compiled model."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.torch_private import pytree
from parcomp.verify.sources import Example

#: For each data rank, the calls whose gradients it accumulates.
Case = Sequence[Sequence[Example]]


def run_step(model: nn.Module, case: Case, data_rank: int, floats: torch.dtype | None = None) -> None:
    """Adds this data rank's gradients to `.grad`. Floating-point inputs are cast to `floats`, if given."""
    # Ranks send back different gradients, so a missing reduction shows even where their batches agree.
    generator = torch.Generator().manual_seed(data_rank)

    def fresh(tensor: torch.Tensor) -> torch.Tensor:  # A model may write to its inputs.
        cast = floats and tensor.is_floating_point() and tensor.ndim
        return tensor.detach().to(floats if cast else tensor.dtype, copy=True)

    for example in case[data_rank]:
        example = pytree.tree_map_only(torch.Tensor, fresh, example)
        roots = _roots(model(**example) if isinstance(example, dict) else model(*example))
        torch.autograd.backward(roots, [_upstream(root, generator) for root in roots])


def _roots(output: Any) -> list[torch.Tensor]:
    """The losses, which are the scalar outputs, or else every output that takes a gradient."""
    live = [tensor for tensor in _tensors(output) if tensor.requires_grad]
    if not live:
        raise ParcompError("no output of the model takes a gradient, so there is nothing to compare.")
    return [tensor for tensor in live if tensor.ndim == 0] or live


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _upstream(root: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if root.ndim:
        return torch.randn(root.shape, generator=generator).to(root)
    return (0.5 + torch.rand((), generator=generator)).to(root)
