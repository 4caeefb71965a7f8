"""The Python state of a model that a trace bakes in."""

import dataclasses
import logging
import pickle
import random
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn

from parcomp.torch_private import untraced
from parcomp.trace import huggingface
from parcomp.trace.signature import PLAIN

# What compile adds to the model it returns.
ATTACHED = ("plan", "data_rank", "data_size", "generated_code", "num_items", "no_sync")

# A recurrent module's own cache of its parameters, which its forward refreshes.
_CACHES = {"_flat_weights", "_flat_weight_refs"}
_NOT_SETTINGS = (frozenset(vars(nn.Module())) - {"training"}) | _CACHES | huggingface.BOOKKEEPING
# Settings are checked on every call, so they are followed only this deep, and not into larger containers.
_DEPTH, _LONGEST = 4, 1024
_ATOMS = frozenset((type(None), bool, int, str))
_CONTAINERS = (list, tuple, set, frozenset, dict, deque)
_OPAQUE = (type, ModuleType, FunctionType, PurePath, logging.Logger, torch.optim.Optimizer)
_STREAMS = (Iterator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_LIBRARIES = ("builtins", "torch", "transformers", "peft", "parcomp")


Settings = list[dict[str, Hashable]]


def settings(modules: Iterable[nn.Module], streams: bool = False) -> Settings:
    """Each module's plain attributes and buffer types, in a form that compares by value.

    `streams` adds how far each iterator and random generator has come, which matters only inside forward.
    """
    return Reader(modules, streams).read()


class _Identity:
    """Equal for the very same object. It keeps the object alive, so that no other can take its id."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Reader:
    """Reads settings, and notes everything mutable that it looked into."""

    def __init__(self, modules: Iterable[nn.Module], streams: bool = False) -> None:
        self._modules, self._streams = list(modules), streams
        # Each entry keeps its value alive, so that no other can take its id.
        self._seen: dict[int, tuple[object, Hashable]] = {id(x): (x, _Identity(x)) for x in self._modules}
        self.objects: list[object] = []
        self.containers: list[Collection[object]] = []
        self._summarised: list[object] = []
        self._slots: list[tuple[object, str]] = []
        self._classes: dict[type, dict[str, Hashable]] = {}

    def read(self) -> Settings:
        found: Settings = []
        for module in self._modules:
            ignored = _NOT_SETTINGS if found else _NOT_SETTINGS | {"generated_code"}
            own = self._of_class(type(module)) | {
                key: value if type(value) in _ATOMS else self._fingerprint(value, _DEPTH)
                for key, value in vars(module).items()
                if key not in ignored
            }
            own["__class__"] = type(module)
            for name, buffer in module._buffers.items():
                own[name] = None if buffer is None else (buffer.shape, buffer.dtype)
            found.append(own)
        return found

    def facts(self) -> object:
        """The present state of what was read and is not an item of one of `objects` or `containers`."""
        slots = [_Identity(getattr(value, name, None)) for value, name in self._slots]
        classes = [_class_settings(kind) for kind, plain in self._classes.items() if plain]
        return list(map(_summary, self._summarised)), slots, classes

    def _fingerprint(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, PLAIN):
            return value if value == value else "nan"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._describe(value, depth - 1) if depth else _Identity(value)
        return self._seen[id(value)][1]

    def _of_class(self, kind: type) -> dict[str, Hashable]:
        if kind not in self._classes:
            self._classes[kind] = _class_settings(kind)
        return self._classes[kind]

    def _describe(self, value: Any, depth: int) -> Hashable:
        if (summary := _summary(value)) is not None:
            self._summarised.append(value)
            return summary
        if isinstance(value, _CONTAINERS):
            self.containers.append(value)
            if isinstance(value, dict):
                return tuple([(k, self._fingerprint(v, depth)) for k, v in value.items()])
            return tuple([self._fingerprint(x, depth) for x in value])
        if isinstance(value, _STREAMS) and self._streams:
            with suppress(Exception):
                return pickle.dumps(value)
        if isinstance(value, MethodType):
            return _Identity(value), self._fingerprint(value.__self__, depth + 1)
        if isinstance(value, _OPAQUE):
            return _Identity(value)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
        if is_record or huggingface.is_config(value):
            return _Identity(type(value)), self._describe(self._fields(value), depth)
        if _library(type(value)) == "parcomp":  # Its state is the run's, but for a forward that it replaced.
            return _Identity(value), self._fingerprint(getattr(value, "replaced", None), depth + 1)
        # What is private and no number or text is mostly a cache.
        fields = self._fields(value).items()
        shown = {k: v for k, v in fields if k[0] != "_" or isinstance(v, int | float | str)}
        return _Identity(value), self._describe(shown, depth)

    def _fields(self, value: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if hasattr(value, "__dict__"):
            self.objects.append(value)
            fields |= {k: v for k, v in vars(value).items() if k not in huggingface.BOOKKEEPING}
        if isinstance(value, nn.Module):  # It is not registered, so its buffers are constants.
            self.containers += [value._buffers, value._modules]
            return (
                {k: v for k, v in fields.items() if k not in _NOT_SETTINGS} | value._buffers | value._modules
            )
        if isinstance(value, partial):
            return fields | {"func": value.func, "args": value.args, "keywords": value.keywords}
        for kind in (x for x in type(value).__mro__ if "__slots__" in vars(x)):
            for name in (name for name, x in vars(kind).items() if type(x) is MemberDescriptorType):
                self._slots.append((value, name))
                fields[name] = getattr(value, name, None)
        return fields


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _class_settings(kind: type) -> dict[str, Hashable]:
    """The plain, public attributes of the user's own classes, which an instance reads as its own."""
    own = (x for x in reversed(kind.__mro__) if _library(x) not in _LIBRARIES)
    found = (item for x in own for item in vars(x).items())
    return {k: v if v == v else "nan" for k, v in found if k[0] != "_" and isinstance(v, PLAIN)}


def _summary(value: Any) -> Hashable | None:
    """What stands for a value that is not read item by item, if this is one."""
    if isinstance(value, torch.Tensor):
        return _Identity(value), None if isinstance(value, nn.Parameter) else _contents(value)
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.shape, value.dtype, hash(value.tobytes())
    if isinstance(value, _CONTAINERS) and len(value) > _LONGEST:
        return _Identity(value), len(value)
    return None


def _contents(tensor: torch.Tensor) -> Hashable:
    """A write through `.data` or numpy leaves the version alone, so values count where they come cheap."""
    version = 0 if tensor.is_inference() else tensor._version
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return version
    with untraced():
        is_cheap = tensor.is_cpu and tensor.numel() <= _LONGEST and not tensor.is_quantized
        return version, tensor.requires_grad, tensor.data_ptr(), _bytes(tensor) if is_cheap else None


def _bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).flatten()
    return flat.view(torch.uint8).numpy().tobytes()
