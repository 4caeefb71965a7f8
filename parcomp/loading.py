"""Moves a model's state into its shards: rank 0's values, or new ones for a model on `meta`."""

import math

import torch
from torch import nn

from parcomp.runtime.agreement import together
from parcomp.runtime.collectives import broadcast_from_first
from parcomp.runtime.draws import draw, mix
from parcomp.runtime.shards import Shards
from parcomp.trace.initialise import Initialiser


def fill(model: nn.Module, shards: Shards, seed: int | None) -> dict[str, torch.Tensor]:
    """Fills the shards one unit at a time, and returns the buffers by name. The model is not changed."""
    world, device = shards.mesh.world, shards.device
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    tensors: dict[str, torch.Tensor] = {**parameters, **buffers}
    on_meta = any(tensor.is_meta for tensor in tensors.values())

    # Where rank 0 has no weights to send, each rank makes the same ones for itself.
    first_seed = draw() if seed is None and on_meta else mix(seed)
    decided = torch.tensor([first_seed, all(p.is_meta for p in parameters.values())], device=device)
    broadcast_from_first(decided, world.group)
    base_seed, everyone_builds = decided.tolist()
    with together(world):
        builds = everyone_builds or (on_meta and world.rank == 0)
        initialiser = Initialiser(model, device) if builds else None
    failures: list[Exception] = []

    def values(names: list[str], anew: bool) -> dict[str, torch.Tensor]:
        wanted = [name for name in names if anew or tensors[name].is_meta]
        try:
            made = initialiser.values(wanted, mix(base_seed, *wanted)) if wanted and initialiser else {}
        except Exception as error:
            # The other ranks are waiting in a broadcast. They hear of it below.
            failures.append(error)
            return {}
        return {name: made[name] if name in made else tensors[name].detach() for name in names}

    for unit, parts in zip(shards.storage.units, shards.slices, strict=True):
        names = sorted(slot.name for slot in (*unit.trained.slots, *unit.frozen.slots))
        found = values(names, everyone_builds) if world.rank == 0 or everyone_builds else {}
        for flat, part in zip((unit.trained, unit.frozen), parts, strict=True):
            sizes = [math.prod(slot.whole_shape) for slot in flat.slots]
            wholes = torch.zeros(sum(sizes), dtype=part.dtype, device=device)
            pieces = zip(flat.slots, wholes.split(sizes), strict=True)
            named = {slot.name: piece.view(slot.whole_shape) for slot, piece in pieces}
            for name, whole in named.items() if found else ():
                whole.copy_(found[name])
            if wholes.numel() and not everyone_builds:
                broadcast_from_first(wholes, world.group)
            for name, whole in named.items():
                shards.parameters[name].copy_(whole)

    found = values(list(buffers), False) if world.rank == 0 else {}
    placed = {name: torch.empty(old.shape, dtype=old.dtype, device=device) for name, old in buffers.items()}
    for name, buffer in placed.items():
        if found:
            buffer.copy_(found[name])
        if buffer.numel():
            broadcast_from_first(buffer, world.group)
    with together(world):
        if failures:
            raise failures[0]
    return placed
