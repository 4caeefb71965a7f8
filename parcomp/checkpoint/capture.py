"""Turns a user's state into entries of the index, and into the parts of tensors that this rank writes."""

import zlib
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parcomp.checkpoint import records
from parcomp.checkpoint.generators import generators
from parcomp.checkpoint.optimizers import describe_optimizer, labelled_state
from parcomp.checkpoint.state import (
    Slot,
    accessors,
    check_tensor,
    compiled_part,
    data_place,
    draws_of,
    identity,
    parameter_names,
)
from parcomp.checkpoint.transfer import Part, parts_of
from parcomp.checkpoint.values import Stored, dtype_name, encode
from parcomp.pretrained import offline
from parcomp.runtime.sharded import ShardedTensor

RNG = "<rng>."  # before the names of the default generators, to set them apart from the user's keys


@dataclass
class Captured:
    entry: dict[str, Any]
    own: dict[str, torch.Tensor] = field(default_factory=dict)  # its tensors that may differ between ranks
    per_rank: bool = False


class Capture:
    def __init__(self, slots: list[Slot], rank: int, size: int) -> None:
        self._rank, self._size, self.place = rank, size, data_place(slots)
        self._common: dict[str, torch.Tensor] = {}  # parameters and sharded tensors: one for all ranks
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self.entries: dict[str, Captured] = {}
        names = parameter_names(slots)
        for slot in sorted(slots, key=lambda slot: (slot.kind != "module", slot.key)):
            self._add_slot(slot, names)
        for name, generator in generators().items():
            self._add(RNG + name, {"kind": "generator"}, generator.get(), per_rank=True)
        order = {slot.key: at for at, slot in enumerate(slots)}
        self.entries = dict(sorted(self.entries.items(), key=lambda item: order.get(item[0], len(order))))

    def outline(self) -> dict[str, list[str]]:
        """What must be alike on all ranks."""
        sharded = [(name, x) for name, x in self._common.items() if isinstance(x, ShardedTensor)]
        return {
            "keys": sorted(f"{key} ({x.entry['kind']})" for key, x in self.entries.items() if RNG not in key),
            "sharded tensors": [f"{name}: {x.dtype}{list(x.shape)}" for name, x in sharded],
        }

    def digests(self) -> dict[str, str]:
        return {key: records.digest(x.entry["value"], x.own) for key, x in self.entries.items() if x.per_rank}

    def parts(self, holders: dict[str, list[int]]) -> tuple[list[Part], dict[str, Any]]:
        """What this rank writes, and the type of each tensor that it brings to the index.

        `holders` gives, for each rank, the first rank with the same version of an entry.
        """
        plain = {name: x for name, x in self._common.items() if not isinstance(x, ShardedTensor)}
        brought: dict[str, torch.Tensor] = plain if self._rank == 0 else {}
        for key, captured in self.entries.items():
            if self._rank == 0:
                brought |= captured.own
            elif key in holders and holders[key][self._rank] == self._rank:
                name = records.record_name(key, self._rank)
                brought[name] = records.pack(captured.entry["value"], captured.own)
        parts = [part for name, tensor in brought.items() for part in parts_of(name, tensor)]
        members: dict[Any, set[int]] = {None: {self._rank}}
        for name, tensor in self._common.items():
            if isinstance(tensor, ShardedTensor):
                if (group := tensor.ownership.group) not in members:
                    members[group] = set(dist.get_process_group_ranks(group))
                # Replicas share the work: a tensor is written by the group of a rank that its name picks.
                if zlib.crc32(name.encode()) % self._size in members[group]:
                    parts += parts_of(name, tensor, counted=True)
        listed = brought | self._common if self._rank == 0 else brought
        return parts, {
            name: {"dtype": dtype_name(x.dtype), "shape": list(x.shape)} for name, x in listed.items()
        }

    def _add_slot(self, slot: Slot, names: dict[int, str]) -> None:
        kind, value = slot.kind, slot.value
        entry: dict[str, Any] = {"kind": kind, "class": type(value).__name__}
        if kind == "module":
            state = dict(value.state_dict(keep_vars=True))
            about = _describe_model(value) if self._rank == 0 else {}
            self._add(slot.key, entry | about, state, per_rank=True)
        elif kind == "optimizer":
            self._add(slot.key, entry | describe_optimizer(value, names), labelled_state(value, names))
        elif found := accessors(value):
            self._add(slot.key, entry, found.get(), per_rank=True)
        else:
            self._add(slot.key, entry, value)

    def _add(self, key: str, entry: dict[str, Any], value: Any, per_rank: bool = False) -> None:
        captured = self.entries[key] = Captured(entry, per_rank=per_rank)
        own_names: dict[object, str] = {}

        def store(tensor: torch.Tensor, path: str) -> Stored:
            check_tensor(tensor, path)
            sharded = isinstance(tensor, ShardedTensor)
            is_common = sharded or (isinstance(tensor, nn.Parameter) and entry["kind"] == "module")
            names, tensors = (self._names, self._common) if is_common else (own_names, captured.own)
            if identity(tensor) not in names:
                name = path.replace("@", "@@")  # A single @ marks a rank's record.
                while name in self._taken:
                    name += "'"
                self._taken.add(name)
                names[identity(tensor)], tensors[name] = name, tensor
            return Stored(
                names[identity(tensor)], tensor.dtype, tuple(tensor.shape), sharded, tensor.device.type
            )

        entry["value"] = encode(value, key, store)


def _describe_model(module: nn.Module) -> dict[str, Any]:
    """What a checkpoint notes about a model beside its tensors."""
    found: dict[str, Any] = {"parameters": sum(p.numel() for p in module.parameters())}
    if (compiled := compiled_part(module)) is not None:
        plan = vars(compiled)["plan"]
        settings = {x.name: getattr(plan, x.name) for x in fields(plan)}
        found["plan"] = {name: x for name, x in settings.items() if isinstance(x, int | float | str)}
    if draws := draws_of(module):
        found["seed"] = draws.seed
    try:
        return found | {"pretrained": offline.describe(module)}
    except Exception as error:  # A config that cannot be written must not cost the run its checkpoint.
        return found | {"not_exportable": f"{type(error).__name__}: {error}"}
