"""Matches a checkpoint to a live state. Nothing live changes until all of it has been read and checked."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from parcomp.checkpoint import records
from parcomp.checkpoint.capture import RNG
from parcomp.checkpoint.files import as_bytes
from parcomp.checkpoint.generators import generators
from parcomp.checkpoint.index import Index
from parcomp.checkpoint.optimizers import matched_state
from parcomp.checkpoint.places import Places
from parcomp.checkpoint.state import (
    Accessors,
    Slot,
    accessors,
    check_tensor,
    draws_of,
    identity,
    parameter_names,
)
from parcomp.checkpoint.transfer import Part, check_parts, parts_of, read_parts, read_whole
from parcomp.checkpoint.values import Stored, decode, with_tensors
from parcomp.errors import CheckpointError
from parcomp.pretrained.adapter_files import keep_with_adapters
from parcomp.pretrained.matching import listed
from parcomp.runtime.draws import mix
from parcomp.runtime.sharded import ShardedTensor
from parcomp.torch_private import pytree


class _Source(NamedTuple):
    stored: Stored
    own: torch.Tensor | None  # its bytes, where they are in this rank's record
    live: torch.Tensor  # held, so that no other tensor takes its identity


class Restore:
    def __init__(self, index: Index, slots: list[Slot], places: Places, rng: bool) -> None:
        self._index, self._places, self._names = index, places, parameter_names(slots)
        self._rng = rng
        self._fresh: list[Part] = []  # of new tensors
        self._live: list[Part] = []
        self._sources: dict[object, _Source] = {}  # of live tensors
        self._record: dict[str, torch.Tensor] = {}  # the bytes in the record that was opened last
        self._objects: list[tuple[str, Accessors, Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._finish: list[Callable[[], Any]] = []
        adders = {
            "module": self._add_module,
            "optimizer": self._add_optimizer,
            "object": self._add_object,
            "value": self._add_value,
        }
        for slot in slots:
            adders[slot.kind](slot, self._entry(slot))

    def read(self, apart: list[str], beat: Callable[[], None]) -> None:
        """Live tensors are read twice, since there is no memory for a second copy of them.

        `apart` names the generators that now differ between ranks.
        """
        if self._rng:
            with self._index.reading():
                self._add_generators(apart)
        read_parts(self._index, self._fresh, beat)
        check_parts(self._index, self._live, beat)

    def set_objects(self) -> None:
        """First, since an object may refuse its state, and these can be put back."""
        for key, (get, put), value in self._objects:
            with contextlib.suppress(Exception):  # It may have no state before it is first used.
                self._undo.append(partial(put, copy.deepcopy(get())))
            try:
                put(value)
            except Exception as error:
                raise CheckpointError(f"{key} refused its saved state with {error!r}") from error

    def undo(self) -> None:
        for put_back in reversed(self._undo):
            with contextlib.suppress(Exception):
                put_back()

    def finish(self, beat: Callable[[], None]) -> None:
        read_parts(self._index, self._live, beat)
        for step in self._finish:
            step()

    def _entry(self, slot: Slot) -> dict[str, Any]:
        path, entries = self._index.path, self._index.entries
        if slot.key not in entries:
            raise CheckpointError(f"{path} has no {slot.key!r}. It has {', '.join(map(repr, entries))}.")
        if (entry := entries[slot.key])["kind"] != slot.kind:
            raise CheckpointError(
                f"{slot.key!r} was saved from a {entry['class']} ({entry['kind']}), and the state has a "
                f"{type(slot.value).__name__} ({slot.kind}) there. Pass the same kind of thing."
            )
        return entry

    def _open(self, key: str, entry: dict[str, Any], rank: int = 0) -> Any:
        """An entry's value as that rank saved it."""
        node, self._record = entry["value"], {}
        if holder := entry["holders"][rank] if "holders" in entry else 0:
            node, self._record = records.unpack(read_whole(self._index, records.record_name(key, holder)))
        return decode(node)

    def _new(self, stored: Stored, like: torch.Tensor | None = None) -> torch.Tensor:
        if like is None and stored.sharded and self._places.size > 1:
            raise CheckpointError(
                f"{stored.name} was saved in shards, and the state has no tensor there to show which part "
                "this rank holds. Put one there, or pass the module or optimizer itself."
            )
        device = "cuda" if stored.device == "cuda" and torch.cuda.is_initialized() else "cpu"
        if stored.name in self._record:
            return self._record[stored.name].clone().view(stored.dtype).view(stored.shape).to(device)
        if like is None:
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
        else:
            tensor = torch.empty_like(like, dtype=stored.dtype)
        self._fresh += parts_of(stored.name, tensor)
        return tensor

    def _fill(self, stored: Stored, live: torch.Tensor, path: str | None = None) -> torch.Tensor:
        check_tensor(live, path := path or stored.name)
        both_float = live.is_floating_point() and stored.dtype.is_floating_point
        if live.shape != stored.shape or not (live.dtype == stored.dtype or both_float):
            raise CheckpointError(
                f"{path} was saved as {stored.dtype}{list(stored.shape)}, and is "
                f"{live.dtype}{list(live.shape)}. Build the model as it was when it was saved."
            )
        source = _Source(stored, self._record.get(stored.name), live)
        if (first := self._sources.setdefault(identity(live), source)) is not source:
            if not self._are_alike(first, source):
                raise CheckpointError(
                    f"{path} is tied to {first.stored.name}, and they were saved as two tensors. Untie them."
                )
        elif stored.name in self._record:
            self._finish.append(partial(live.detach().copy_, self._new(stored)))
        else:
            self._live += parts_of(stored.name, live)
        return live

    def _are_alike(self, one: _Source, other: _Source) -> bool:
        """A plain tensor that two entries share, as a module and its part do a buffer, is saved twice."""
        if one.stored.name == other.stored.name:
            return True
        if one.stored.sharded or other.stored.sharded or one.stored.dtype != other.stored.dtype:
            return False
        first, second = (
            as_bytes(read_whole(self._index, x.stored.name)) if x.own is None else x.own for x in (one, other)
        )
        return torch.equal(first, second)

    def _fill_or_new(self, stored: Stored, live: Any) -> torch.Tensor:
        if isinstance(live, ShardedTensor | nn.Parameter) or (stored.sharded and torch.is_tensor(live)):
            return self._fill(stored, live)
        fits = torch.is_tensor(live) and live.shape == stored.shape and not live.is_meta
        fits = fits and live.dtype == stored.dtype and 0 not in live.stride()
        return self._fill(stored, live) if fits else self._new(stored)

    def _add_module(self, slot: Slot, entry: dict[str, Any]) -> None:
        module = slot.value
        saved = self._open(slot.key, entry, self._places.same_data_rank() or 0)
        live = module.state_dict(keep_vars=True)
        missing, extra = [x for x in live if x not in saved], [x for x in saved if x not in live]
        if missing or extra:
            faults = [f"lacks {listed(missing, 3)}"] * bool(missing) + [
                f"also has {listed(extra, 3)}"
            ] * bool(extra)
            raise CheckpointError(
                f"{slot.key} in {self._index.path} is another model: it {' and '.join(faults)}. "
                "Build the model as it was when it was saved."
            )
        held, others = {id(x) for x in (*module.parameters(), *module.buffers())}, {}
        for name, value in saved.items():
            if id(live[name]) in held:
                self._fill(value, live[name], f"{slot.key}.{name}")
            else:  # extra state, or what a hook made
                others[name] = with_tensors(value, live[name], self._fill_or_new)
        if others:
            self._finish.append(partial(module.load_state_dict, others, strict=False))
        trained = entry.get("pretrained", {}).get("unfrozen", ())
        self._finish.append(partial(keep_with_adapters, module, trained))
        if self._rng and "seed" in entry and (draws := draws_of(module)):
            self._finish.append(partial(setattr, draws, "seed", entry["seed"]))

    def _add_optimizer(self, slot: Slot, entry: dict[str, Any]) -> None:
        saved = self._open(slot.key, entry)
        state = matched_state(slot.key, entry, saved, slot.value, self._names, self._new, self._fill)
        self._finish.append(partial(slot.value.load_state_dict, state))

    def _add_object(self, slot: Slot, entry: dict[str, Any]) -> None:
        found = accessors(slot.value)
        assert found is not None
        saved, live = self._open(slot.key, entry, self._places.for_object(slot.key, entry)), None
        with contextlib.suppress(Exception):
            live = found.get()
        is_another = isinstance(saved, dict) and isinstance(live, dict) and set(saved) != set(live)
        if is_another and entry["class"] != type(slot.value).__name__:
            raise CheckpointError(
                f"{slot.key} was saved from a {entry['class']}, whose state has other keys than that of a "
                f"{type(slot.value).__name__}. Build the same object, or leave it out of the state."
            )
        filled = []

        def fetch(stored: Stored, old: Any) -> torch.Tensor:
            if isinstance(old, ShardedTensor) or (stored.sharded and torch.is_tensor(old)):
                filled.append(stored)
                return self._fill(stored, old)
            return self._new(stored)

        value = with_tensors(saved, live, fetch)
        if filled:
            self._finish.append(partial(found.set, value))
        else:
            self._objects.append((slot.key, found, value))

    def _add_value(self, slot: Slot, entry: dict[str, Any]) -> None:
        value = with_tensors(self._open(slot.key, entry), slot.value, self._fill_or_new)
        for tensor in pytree.tree_leaves(slot.value):
            # Dropping it from the container would leave the model that it belongs to as it was.
            if isinstance(tensor, ShardedTensor | nn.Parameter) and identity(tensor) not in self._sources:
                raise CheckpointError(
                    f"{slot.key} holds a tensor of shape {list(tensor.shape)} under a name that it was not "
                    "saved with. Build the model as it was when it was saved."
                )
        self._finish.append(partial(_assign, slot, value))

    def _add_generators(self, apart: list[str]) -> None:
        for name, generator in generators().items():
            if (entry := self._index.generators.get(name)) is None:
                continue
            if (rank := self._places.for_generator(entry, name in apart)) is None:
                # A new data rank among ranks that drew differently: it must not repeat one of them.
                seed = mix(
                    name, entry.get("digest", self._index.manifest.index_sha256), self._places.data_rank
                )
                self._finish.append(partial(generator.seed, seed))
            else:
                state = with_tensors(self._open(RNG + name, entry, rank), None, lambda x, _: self._new(x))
                self._finish.append(partial(generator.set, state))


def _assign(slot: Slot, value: Any) -> None:
    """A dict or list is filled in place, since the program may hold it under another name."""
    old = slot.value
    if type(old) is type(value) and isinstance(old, dict):
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        slot.holder[slot.at] = value
