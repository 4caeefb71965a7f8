"""Gives values to a model that was built on `meta`, a few tensors at a time, by its own initialiser."""

from collections.abc import Sequence

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.runtime.draws import seeded
from parcomp.trace import huggingface
from parcomp.trace.skeleton import skeleton

# Repeated, this is no number that an initialiser gives, and as a bool it is neither value.
_SENTINEL_BYTE = 0xFE


class Initialiser:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        if huggingface.has_adapters(model) and any(p.is_meta for p in model.parameters()):
            raise ParcompError(
                "the model is on meta and has PEFT adapters, which its initialiser would fill as ordinary "
                "layers. Build it with real weights."
            )
        self._device = device
        # Even on meta, a tensor counts the writes to it.
        self._writes = {name: p._version for name, p in model.named_parameters() if p.is_meta}
        self._copy = skeleton(model, lambda t, _: torch.empty(t.shape, dtype=t.dtype, device="meta"))

    def values(self, names: Sequence[str], seed: int) -> dict[str, torch.Tensor]:
        """Initial values of these parameters (in fp32) and buffers.

        They alone are made real, filled with a sentinel. The initialiser then runs on the modules that hold
        them and on those modules' ancestors, which may rescale them; on all other tensors it does nothing.
        """
        places = {name: self._place(name) for name in names}
        blanks = {name: holder[key] for name, (holder, key) in places.items()}
        for name, (holder, key) in places.items():
            holder[key] = self._marked(blanks[name])
        paths = {name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)}
        modules = {self._copy, *map(self._copy.get_submodule, paths)}
        try:
            with torch.no_grad(), seeded(seed, self._device):
                covered = huggingface.initialise(self._copy, modules)
                self._reset(self._copy, modules, covered)
            values = {name: holder[key].detach() for name, (holder, key) in places.items()}
        finally:
            for name, (holder, key) in places.items():
                holder[key] = blanks[name]
        missed = [name for name, value in values.items() if not _is_filled(value)]
        if missed:
            raise ParcompError(
                f"the model is on meta, and its initialiser gives no value to {', '.join(missed)}. "
                "Set it in the module's reset_parameters(), or build the model with real weights."
            )
        for name, value in values.items():
            is_plain = self._copy.get_submodule(name.rpartition(".")[0]) not in covered
            if is_plain and self._writes.get(name, 0) > value._version:
                raise ParcompError(
                    f"the model is on meta, and {name} was written to outside reset_parameters(), which "
                    "cannot be repeated. Do that in a reset_parameters() of its module or of one around it, "
                    "or build the model with real weights."
                )
        return values

    def _place(self, name: str) -> tuple[dict[str, torch.Tensor], str]:
        path, _, key = name.rpartition(".")
        module = self._copy.get_submodule(path)
        return module._parameters if key in module._parameters else module._buffers, key  # type: ignore[return-value]

    def _marked(self, blank: torch.Tensor) -> torch.Tensor:
        if isinstance(blank, nn.Parameter):
            return nn.Parameter(torch.full(blank.shape, torch.nan, dtype=torch.float32, device=self._device))
        marked = torch.empty(blank.shape, dtype=blank.dtype, device=self._device)
        marked.view(-1).view(torch.uint8).fill_(_SENTINEL_BYTE)
        return marked

    def _reset(self, module: nn.Module, wanted: set[nn.Module], skipped: set[nn.Module]) -> None:
        """Children first, as constructors run."""
        for child in module.children():
            if child in wanted and child not in skipped:
                self._reset(child, wanted, skipped)
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if callable(reset) and module not in skipped:
            reset()


def _is_filled(value: torch.Tensor) -> bool:
    if value.is_meta:
        return False
    untouched = value.contiguous().view(-1, 1).view(torch.uint8).eq(_SENTINEL_BYTE).all(dim=1)
    return not (untouched.any() or value.isnan().any())
