"""Pairs a model's tensors with a checkpoint's, and names those that do not pair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from parcomp.errors import CheckpointError
from parcomp.pretrained.deferred import Deferred


@dataclass
class Match:
    # By a tensor's first name in the model. A tied one can be stored under several.
    found: dict[str, dict[str, Deferred]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)

    def require(self, source: str) -> None:
        misshapen = [f"{name} {fault}" for name, fault in self.misshapen.items()]
        kinds = {"missing": self.missing, "extra": self.extra, "misshapen": misshapen}
        if faults := [f"  {kind}: {listed(names)}" for kind, names in kinds.items() if names]:
            remedy = "Build the model from the config that was saved with these weights."
            raise CheckpointError(
                "\n".join([f"the weights in {source} do not fit the model.", *faults, remedy])
            )


def first_names(model: nn.Module) -> dict[int, str]:
    """By `id`, the one name that `named_parameters` or `named_buffers` gives a tensor."""
    return {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def match(model: nn.Module, stored: Mapping[str, Deferred], failures: Mapping[str, str]) -> Match:
    """`failures` are the faults of tensors that are there, and could not be converted."""
    first, state = first_names(model), model.state_dict(keep_vars=True)
    own = {key: tensor for key, tensor in state.items() if id(tensor) in first}
    # Older versions of a model may have saved a buffer that it now computes.
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    result = Match(misshapen={first.get(id(own.get(key)), key): fault for key, fault in failures.items()})
    for key, value in stored.items():
        if key not in own:
            result.extra += [] if key in computed else [key]
        elif fault := misfit(own[key], value):
            result.misshapen.setdefault(first[id(own[key])], fault)
        else:
            result.found.setdefault(first[id(own[key])], {})[key] = value
    wanted = dict.fromkeys(first[id(tensor)] for tensor in (*own.values(), *model.parameters()))
    result.missing = [name for name in wanted if name not in result.found and name not in result.misshapen]
    return result


def misfit(own: torch.Tensor, stored: torch.Tensor) -> str | None:
    if stored.shape != own.shape:
        return f"is stored as {list(stored.shape)} and is {list(own.shape)} in the model"
    if isinstance(own, nn.Parameter) and not (stored.is_floating_point() and stored.itemsize > 1):
        return f"is quantized, as {stored.dtype}"
    return None


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")
