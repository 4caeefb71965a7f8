"""Builds the model that a blueprint describes, and inputs for it."""

import fnmatch
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts.registry import LONGEST, VOCAB, WIDTH, Part, Scope

IGNORED = -100


class Blueprint(NamedTuple):
    """A layer is a tuple of (part, x, y), where x and y count back through the values made so far."""

    layers: tuple[tuple[tuple[str, int, int], ...], ...]
    stem: str = "features"
    head: str = "hidden"
    order: tuple[int, ...] = ()  # in which layers are called, if not once each
    residual: bool = True
    frozen: tuple[str, ...] = ()  # patterns of names


STEMS = {
    "features": lambda m, ids, features: m.project(features.expand(*ids.shape, -1)),
    "tokens": lambda m, ids, features: m.words(ids),
    "both": lambda m, ids, features: m.words(ids) * features.tanh(),
    "positions": lambda m, ids, features: m.words(ids) + m.places(torch.arange(ids.shape[1])),
    "as given": lambda m, ids, features: features,
}


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def next_token(m, h, labels):
    shifted = F.pad(labels, (0, 1), value=0)[:, 1:]
    return entropy(m.head(h), shifted, reduction="sum") / 7


def with_z_loss(m, h, labels):
    return entropy(logits := m.head(h), labels) + logits.logsumexp(-1).square().mean() / 8


HEADS = {
    "hidden": lambda m, h, labels: m.head(h),
    "mean": lambda m, h, labels: entropy(m.head(h), labels),
    "next token": next_token,
    "tied": lambda m, h, labels: entropy(F.linear(h, m.words.weight) / 4 + m.head.bias, labels),
    "tied and fused": lambda m, h, labels: entropy(F.linear(h / 4, m.words.weight, m.head.bias), labels),
    "capped": lambda m, h, labels: entropy(3 * torch.tanh(m.head(h) / 3), labels),
    "smoothed": lambda m, h, labels: entropy(m.head(h), labels, label_smoothing=0.1),
    "weighted": lambda m, h, labels: entropy(m.head(h), labels, weight=torch.arange(1, VOCAB + 1).to(h)),
    "for each token": lambda m, h, labels: entropy(m.head(h), labels, reduction="none"),
    "classes second": lambda m, h, labels: F.cross_entropy(m.head(h).mT, labels),
    "with a z-loss": with_z_loss,
    "pooled": lambda m, h, labels: F.cross_entropy(m.head(h.mean(1)), labels[:, 0]),
    "two losses": lambda m, h, labels: entropy(m.head(h), labels) * entropy(m.head(h.sin()), labels),
    "squared error": lambda m, h, labels: F.mse_loss(m.head(h)[..., 0], (labels > 9).to(h)),
}


class Layer(nn.Module):
    def __init__(self, steps, residual):
        super().__init__()
        self.steps, self.residual = steps, residual
        for index, (name, _, _) in enumerate(steps):
            self.add_module(f"part{index}", Part(name))

    def forward(self, x, skip, scope):
        values = [skip, x]
        for part, (_, *sources) in zip(self.children(), self.steps, strict=True):
            values.append(part(*(values[-1 - back % len(values)] for back in sources), scope))
        return (x + values[-1]) * 0.7 if self.residual else values[-1]


class Drawn(nn.Module):
    """`replayed` are the dropout masks to use, which are those that another copy's call returned."""

    def __init__(self, blueprint):
        super().__init__()
        self.blueprint = blueprint
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.project, self.shared = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer(steps, blueprint.residual) for steps in blueprint.layers)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, features, keep, labels, detour=False, replayed=None):
        blueprint, scope = self.blueprint, Scope(ids, features, keep, detour, self.shared, replayed)
        h = skip = STEMS[blueprint.stem](self, ids, features)
        for index in blueprint.order or range(len(self.layers)):
            h = self.layers[index % len(self.layers)](h, skip, scope)
        result = HEADS[blueprint.head](self, h, labels)
        result = sum(scope.penalties, result) if scope.penalties else result
        return {"values": [result, *scope.sides], "masks": scope.masks}


def build(blueprint):
    torch.manual_seed(0)
    model = Drawn(blueprint)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2:  # A norm's one and a bias's zero would hide a missing term.
            parameter.data += 0.1 * torch.randn(parameter.shape)
        parameter.requires_grad = not any(fnmatch.fnmatch(name, x) for x in blueprint.frozen)
    return model


def inputs(rows, length, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCAB, (2, rows, length), generator=generator)
    keep = torch.rand(rows, length, generator=generator) < 0.7
    keep[:, 0] = True
    features = torch.randn(rows, length, WIDTH, generator=generator).to(dtype)
    if seed % 2:  # Traces take every input to be contiguous.
        features = features.transpose(0, 1).contiguous().transpose(0, 1)
    return ids.clone(), features, keep, labels.masked_fill(~keep, IGNORED)
