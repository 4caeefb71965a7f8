"""Tells, before each call, what has changed in a compiled model since it was traced."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.trace.settings import Reader, Settings
from parcomp.trace.snapshot import Snapshot


class State:
    """A compiled model's settings, which may change, and its modules, hooks and parameters, which may not."""

    def __init__(self, model: nn.Module) -> None:
        self._names, self._modules = zip(*model.named_modules(), strict=True)
        self._structure = [_structure(module) for module in self._modules]
        self._last: tuple[Snapshot, Settings] | None = None
        self._flags = [(name, p, p.requires_grad) for name, p in model.named_parameters()]
        self._flipped: str | None = None

    def read(self) -> Settings:
        """The very same list for as long as nothing changes. The device may be idle while this runs."""
        if self._last is None or not self._last[0].holds():
            self._check_structure()
            self._flipped = next((name for name, p, flag in self._flags if p.requires_grad != flag), None)
            self._last = self._read_afresh()
        # Without gradients the flags decide nothing, and PEFT flips them to disable or switch adapters.
        if self._flipped and torch.is_grad_enabled():
            raise ParcompError(
                f"requires_grad of {self._flipped!r} changed after parcomp.compile, which fixes it. Make the "
                "change first, then compile; or, as inside disable_adapter(), call under torch.no_grad()."
            )
        return self._last[1]

    def _read_afresh(self) -> tuple[Snapshot, Settings]:
        reader, modules = Reader(self._modules), self._modules
        found = reader.read()
        if ties := _ties(modules):
            found.append(ties)
        watched = [*modules, *reader.objects]
        parameters = [p for module in modules for p in module._parameters.values() if p is not None]
        buffers = [b for module in modules for b in module._buffers.values() if b is not None]

        def facts() -> object:
            flags, types = [p.requires_grad for p in parameters], [(b.shape, b.dtype) for b in buffers]
            return flags, types, list(map(type, watched)), reader.facts()

        tables = [x for m in modules for x in (m._modules, m._parameters, m._buffers, *_hooks(m))]
        return Snapshot(watched, [*tables, *reader.containers], facts), found

    def _check_structure(self) -> None:
        for name, module, before in zip(self._names, self._modules, self._structure, strict=True):
            now = _structure(module)
            if now != before:
                topics = ("submodules", "parameters", "hooks")
                topic = next(topic for topic, a, b in zip(topics, before, now, strict=True) if a != b)
                raise ParcompError(
                    f"the {topic} of {repr(name) if name else 'the model'} changed after parcomp.compile, "
                    "which fixes them. Make the change first, then compile."
                )


def _hooks(module: nn.Module) -> tuple[Collection[int], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def _structure(module: nn.Module) -> tuple[list[Any], ...]:
    parameters = [p for p in module._parameters.values() if p is not None]
    return (
        list(module._modules.values()),
        [id(p) for p in parameters],
        [hook for hooks in _hooks(module) for hook in hooks],
    )


def _ties(modules: Iterable[nn.Module]) -> dict[str, Hashable]:
    """For each place of a buffer but its first, where that is. A trace reads it there alone."""
    first: dict[int, int] = {}
    buffers = enumerate(b for module in modules for b in module._buffers.values() if b is not None)
    return {str(at): first[id(b)] for at, b in buffers if first.setdefault(id(b), at) != at}
