"""Makes a model fit to be compared: seeded, in fp32, with no constant weights and with dropout off."""

import random
import re
from dataclasses import dataclass

import numpy
import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.torch_private import pytree
from parcomp.trace.huggingface import is_config
from parcomp.verify.sources import Example, Source

_RANDOM_RATE = re.compile(r"drop|jitter")
_DISTURBANCE = 0.2


@dataclass(frozen=True)
class Subject:
    """A training model in fp32, its own example if it has one, and the random rates that were set to 0."""

    model: nn.Module
    example: Example | None
    silenced: tuple[str, ...]


def prepare(source: Source) -> Subject:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    model, example = source.build()
    for name, tensor in tensors(model).items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ParcompError(
                f"{name} has no values, since it is on meta or belongs to a lazy module. "
                "Return a model that holds weights."
            )
    if not model.training:  # Otherwise, a part in eval mode is so on purpose.
        model.train()
    for tensor in tensors(model).values():
        tensor.data = _widened(tensor.data)
    example = pytree.tree_map_only(torch.Tensor, _widened, example)
    model.cpu().zero_grad()
    _disturb_constants(model)
    return Subject(model, example, _silence(model))


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


@torch.no_grad()
def _disturb_constants(model: nn.Module) -> None:
    """Moves norm weights, biases and the like off one and zero, where a missing term would not show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.min() == parameter.max():
            scale = min(_DISTURBANCE, (parameter.numel() // len(parameter) if parameter.ndim else 1) ** -0.5)
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=scale)


def _silence(model: nn.Module) -> tuple[str, ...]:
    """Turns off dropout, which agrees with the reference only in distribution. Returns the rates' names."""
    configs = [value for module in model.modules() for value in vars(module).values() if is_config(value)]
    silenced = set()
    for holder in (*model.modules(), *configs):
        kind = type(holder).__name__
        for name, value in list(vars(holder).items()):
            named = _RANDOM_RATE.search(name) or (name == "p" and _RANDOM_RATE.search(kind.lower()))
            if named and isinstance(value, float) and 0 < value <= 1:
                vars(holder)[name] = 0.0
                silenced.add(f"{kind}.{name}")
    for config in configs:
        if hasattr(config, "use_cache"):
            config.use_cache = False
    return tuple(sorted(silenced))
