"""The Python state of a model that a trace bakes in, and the structure that `compile` fixes."""

import dataclasses
from collections.abc import Hashable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.trace import huggingface
from parcomp.trace.signature import PLAIN

# What compile adds to the model it returns.
ATTACHED = ("plan", "data_rank", "data_size", "generated_code", "num_items", "no_sync")

_NOT_SETTINGS = (frozenset(vars(nn.Module())) - {"training"}) | huggingface.BOOKKEEPING
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DEPTH = 4


def settings(modules: Iterable[nn.Module]) -> list[dict[str, Hashable]]:
    """Each module's plain attributes and buffer types, in a form that compares by value."""
    seen: dict[int, Hashable] = {}
    found: list[dict[str, Hashable]] = []
    for module in modules:
        ignored = _NOT_SETTINGS if found else _NOT_SETTINGS | {"generated_code"}
        own = {k: _fingerprint(v, seen, _DEPTH) for k, v in vars(module).items() if k not in ignored}
        for name, buffer in module._buffers.items():
            own[name] = None if buffer is None else (buffer.shape, buffer.dtype)
        found.append(own)
    return found


def _fingerprint(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if isinstance(value, PLAIN):
        return value if value == value else "nan"
    if id(value) not in seen:
        seen[id(value)] = _describe(value, seen, depth - 1) if depth else id(value)
    return seen[id(value)]


def _describe(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(_fingerprint(x, seen, depth) for x in value)
    is_config = dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    if (is_config or huggingface.is_config(value)) and hasattr(value, "__dict__"):
        value = {k: v for k, v in vars(value).items() if k not in huggingface.BOOKKEEPING}
    if isinstance(value, dict):
        return tuple((k, _fingerprint(v, seen, depth)) for k, v in value.items())
    return id(value)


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
            [key for kind in _HOOKS for key in getattr(module, kind)],
        )
