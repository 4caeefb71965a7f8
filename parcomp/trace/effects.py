"""What a traced forward changed in Python. A reassigned buffer becomes a write, and the rest is refused."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from parcomp.errors import TraceError
from parcomp.ir.graph import untraceable
from parcomp.torch_private import pytree
from parcomp.trace import huggingface
from parcomp.trace.settings import settings


class Effects:
    """Made before forward runs."""

    def __init__(self, model: nn.Module, arguments: Any) -> None:
        self._model, self._arguments = model, arguments
        self._given = pytree.tree_flatten(arguments)
        self._settings = settings(model.modules(), streams=True)
        self._parts = [(path, module, _parts(module)) for path, module in model.named_modules()]
        self._buffers = [
            (path, module, name, buffer)
            for path, module in model.named_modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    def settle(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """Takes forward's results, and returns those for the graph."""
        self._check_arguments()
        self._check_parts()
        self._check_attributes()
        holders = Counter(id(buffer) for *_, buffer in self._buffers)
        writes = []
        for path, module, name, old in self._buffers:
            if (new := module._buffers[name]) is not old:
                assert new is not None
                if new.requires_grad or holders[id(old)] > 1:
                    raise _refusal(
                        path,
                        module,
                        f"it assigns a tensor that carries a gradient to the buffer {name!r}. Detach it."
                        if new.requires_grad
                        else f"it assigns to {name!r}, a buffer that another module shares. Use copy_.",
                    )
                writes.append((old, new.clone()))
                module._buffers[name] = old
        # A result may be a view of a buffer as it was, and an assignment would have left that alone.
        results = [x.clone() if writes and not x.requires_grad else x for x in results]
        for old, new in writes:
            old.copy_(new)
        return results

    def _check_arguments(self) -> None:
        (leaves, structure), (before, shape) = pytree.tree_flatten(self._arguments), self._given
        if structure != shape or any(a is not b for a, b in zip(leaves, before, strict=True)):
            cause = "it changes a list or dict that it was given, and a graph would not. Return a new one."
            raise _refusal("", self._model, cause)

    def _check_parts(self) -> None:
        for path, module, before in self._parts:
            for topic, now in _parts(module).items():
                if list(map(id, now)) != list(map(id, before[topic])):
                    cause = f"its {topic} change during forward, which a graph would not repeat."
                    raise _refusal(path, module, f"{cause} Set them up before compile.")

    def _check_attributes(self) -> None:
        now = settings(self._model.modules(), streams=True)
        for (path, module), old, new in zip(self._model.named_modules(), self._settings, now, strict=True):
            if changed := [key for key in old | new if old.get(key, module) != new.get(key, module)]:
                raise _refusal(
                    path,
                    module,
                    f"its attribute {changed[0]!r} changes during forward, which a graph would not repeat. "
                    "Return the value, or keep it in a buffer of fixed shape.",
                )


def _parts(module: nn.Module) -> dict[str, list[object]]:
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return {
        "submodules": [*module._modules.values()],
        "parameters": [*module._parameters.values()],
        "hooks": [hook for hook in hooks if not huggingface.is_own_hook(hook)],
    }


def _refusal(path: str, module: nn.Module, cause: str) -> TraceError:
    code = getattr(module.forward, "__code__", None)
    return untraceable(path, f"{code.co_filename}:{code.co_firstlineno}" if code else None, cause)
