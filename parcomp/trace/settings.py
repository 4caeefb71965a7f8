"""The Python state of a model that a trace bakes in, and the structure that `compile` fixes."""

import dataclasses
import logging
from collections.abc import Hashable, Iterable
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.trace import huggingface
from parcomp.trace.signature import PLAIN

# What compile adds to the model it returns.
ATTACHED = ("plan", "data_rank", "data_size", "generated_code", "num_items", "no_sync")

# A recurrent module's own cache of its parameters, which its forward refreshes.
_CACHES = {"_flat_weights", "_flat_weight_refs"}
_NOT_SETTINGS = (frozenset(vars(nn.Module())) - {"training"}) | _CACHES | huggingface.BOOKKEEPING
# Settings are read on every call, so they are followed only this deep, and not into larger containers.
_DEPTH, _LONGEST = 4, 1024
_ATOMS = frozenset((type(None), bool, int, str))
_OPAQUE = (nn.Module, type, ModuleType, FunctionType, MethodType, logging.Logger, torch.optim.Optimizer)


def settings(modules: Iterable[nn.Module]) -> list[dict[str, Hashable]]:
    """Each module's plain attributes and buffer types, in a form that compares by value."""
    seen: dict[int, Hashable] = {}
    found: list[dict[str, Hashable]] = []
    for module in modules:
        ignored = _NOT_SETTINGS if found else _NOT_SETTINGS | {"generated_code"}
        own = {
            key: value if type(value) in _ATOMS else _fingerprint(value, seen, _DEPTH)
            for key, value in vars(module).items()
            if key not in ignored
        }
        for name, buffer in module._buffers.items():
            own[name] = None if buffer is None else (buffer.shape, buffer.dtype)
        found.append(own)
    return found


class _Identity:
    """Equal for the very same object. It keeps the object alive, so that no other can take its id."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if isinstance(value, PLAIN):
        return value if value == value else "nan"
    if id(value) not in seen:
        seen[id(value)] = _describe(value, seen, depth - 1) if depth else _Identity(value)
    return seen[id(value)]


def _describe(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if isinstance(value, torch.Tensor):
        is_constant = not isinstance(value, nn.Parameter) and not value.is_inference()
        return _Identity(value), value._version if is_constant else 0
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.shape, value.dtype, hash(value.tobytes())
    if isinstance(value, list | tuple | set | frozenset | dict) and len(value) > _LONGEST:
        return _Identity(value), len(value)
    if isinstance(value, list | tuple | set | frozenset):
        return tuple([_fingerprint(x, seen, depth) for x in value])
    if isinstance(value, dict):
        return tuple([(k, _fingerprint(v, seen, depth)) for k, v in value.items()])
    if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__"):
        return _Identity(value)
    fields = {k: v for k, v in vars(value).items() if k not in huggingface.BOOKKEEPING}
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace) or huggingface.is_config(value):
        return _Identity(type(value)), _describe(fields, seen, depth)
    return _Identity(value), _describe({k: v for k, v in fields.items() if k[0] != "_"}, seen, depth)


class Structure:
    """A compiled model's modules, hooks and parameters, none of which may change."""

    def __init__(self, model: nn.Module) -> None:
        self._names, self.modules = zip(*model.named_modules(), strict=True)
        self._parts = [self._read(module) for module in self.modules]

    def check(self) -> None:
        for name, module, before in zip(self._names, self.modules, self._parts, strict=True):
            now = self._read(module)
            if now != before:
                topics = ("submodules", "parameters", "requires_grad flags", "hooks")
                topic = next(topic for topic, a, b in zip(topics, before, now, strict=True) if a != b)
                raise ParcompError(
                    f"the {topic} of {repr(name) if name else 'the model'} changed after parcomp.compile, "
                    "which fixes them. Make the change first, then compile."
                )

    @staticmethod
    def _read(module: nn.Module) -> tuple[list[Any], ...]:
        parameters = [p for p in module._parameters.values() if p is not None]
        return (
            list(module._modules.values()),
            [id(p) for p in parameters],
            [p.requires_grad for p in parameters],
            [
                *module._forward_pre_hooks,
                *module._forward_hooks,
                *module._backward_pre_hooks,
                *module._backward_hooks,
            ],
        )
