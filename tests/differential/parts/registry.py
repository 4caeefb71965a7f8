"""The table of parts, what the parts of one call share, and the makers of their members."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, VOCAB, EXPERTS, LONGEST, RATE = 16, 4, 23, 6, 16, 0.5


@dataclass
class Scope:
    """What the parts of one call share."""

    ids: Tensor
    features: Tensor
    keep: Tensor  # [batch, length], and true for each row's first token
    detour: bool
    shared: nn.Linear
    replayed: list[Tensor] | None  # for the reference: the masks that the compiled model drew
    masks: list[Tensor] = field(default_factory=list)
    sides: list[Tensor] = field(default_factory=list)  # further outputs
    penalties: list[Tensor] = field(default_factory=list)  # further terms of the loss

    def dropout(self, x, training, inplace=False):
        if self.replayed is None or not training:
            return F.dropout(x, RATE, training, inplace)
        return x * self.replayed[len(self.masks)] / (1 - RATE)

    def seen(self, result, if_dropped):
        """Reads a mask off a later value, and not off the dropout itself, which so can still be fused."""
        self.masks.append(result != if_dropped)
        return result


class Entry(NamedTuple):
    apply: Callable
    members: dict[str, Callable]


# Seeded draws follow from this order, and from that of each family's parts.
_ORDER = (
    *("matrices", "weights", "norms", "attention", "pointwise", "foreign", "tokens", "rows"),
    *("in place", "buffers", "dropout", "outputs", "experts"),
)
FAMILIES: dict[str, list[str]] = {family: [] for family in _ORDER}
PARTS: dict[str, Entry] = {}


class Part(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        for member, make in PARTS[name].members.items():
            setattr(self, member, make())

    def forward(self, x, y, scope):
        return PARTS[self.name].apply(self, x, y, scope)


def part(family, name, apply=None, **members):
    def register(apply):
        FAMILIES[family].append(name)
        PARTS[name] = Entry(apply, members)

    return register(apply) if apply else register


def plain(family, functions):
    """Parts that are functions of the two values alone."""
    for name, function in functions.items():
        part(family, name, lambda m, x, y, s, function=function: function(x, y))


def linear(inputs=WIDTH, outputs=WIDTH, bias=True):
    return lambda: nn.Linear(inputs, outputs, bias)


def weight(*shape):
    return lambda: nn.Parameter(torch.randn(shape) / (shape[-1] if len(shape) > 1 else 1) ** 0.5)


def buffer(*shape):
    return lambda: nn.Buffer(torch.randn(shape))


def numbered(x, dim):
    return torch.arange(x.shape[dim], dtype=x.dtype).view(-1, *[1] * (x.ndim - dim - 1))
