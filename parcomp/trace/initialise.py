"""Gives values to a model that was built on `meta`, a few tensors at a time, by its own initialiser."""

import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.runtime.draws import mix, seeded
from parcomp.trace import adapters, huggingface

# Repeated, this is no number that an initialiser gives, and as a bool it is neither value.
_SENTINEL_BYTE = 0xFE
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by an element's bytes
_CHECKED_AT_ONCE = 2**22  # elements
_LAYER = re.compile(r"(.*?\.)??\d+(?=\.)")


class Initialiser:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._copy, self._names = adapters.bare(model)
        self._adapted = adapters.on_meta(model) if huggingface.has_adapters(model) else self._copy
        # Even on meta, a tensor counts the writes to it.
        self._writes = {name: p._version for name, p in model.named_parameters() if p.is_meta}

    def each(self, names: Sequence[str], seed: int) -> Iterator[dict[str, torch.Tensor]]:
        """Values for a layer at a time, and outside the layers for a module at a time.

        The groups and their seeds follow from the names alone. Units would not do: they follow from a trace.
        """
        groups: dict[tuple[str, bool], list[str]] = {}
        for name in sorted(names):
            own = self._names.get(name, name)
            layer = _LAYER.match(own)
            groups.setdefault(
                (layer[0] if layer else own.rpartition(".")[0], name in self._names), []
            ).append(name)
        return (self.values(group, mix(seed, *key)) for key, group in groups.items())

    def values(self, names: Sequence[str], seed: int) -> dict[str, torch.Tensor]:
        """Initial values of these parameters (in fp32) and buffers."""
        own = {name: self._names[name] for name in names if name in self._names}
        return self._of_model(own, seed) | self._of_adapters([x for x in names if x not in own], seed)

    def _of_model(self, names: dict[str, str], seed: int) -> dict[str, torch.Tensor]:
        """The initialiser runs on the modules that hold them, and their ancestors, which may rescale."""
        if not names:
            return {}
        paths = {name.rsplit(".", up)[0] for name in names.values() for up in range(1, name.count(".") + 1)}
        modules, covered = {self._copy, *map(self._copy.get_submodule, paths)}, set()

        def initialise() -> None:
            covered.update(huggingface.initialise(self._copy, modules))
            self._reset(self._copy, modules, covered)

        made = self._made(self._copy, list(names.values()), seed, initialise)
        if missed := [name for name, own in names.items() if not _is_filled(made[own])]:
            raise ParcompError(
                f"the model is on meta, and its initialiser gives no value to {', '.join(missed)}. "
                "Set it in the module's reset_parameters(), or build the model with real weights."
            )
        for name, own in names.items():
            is_plain = self._copy.get_submodule(own.rpartition(".")[0]) not in covered
            if is_plain and self._writes.get(name, 0) > made[own]._version:
                raise ParcompError(
                    f"the model is on meta, and {name} was written to outside reset_parameters(), which "
                    "cannot be repeated. Do that in a reset_parameters() of its module or of one around it, "
                    "or build the model with real weights."
                )
        return {name: made[own] for name, own in names.items()}

    def _of_adapters(self, names: list[str], seed: int) -> dict[str, torch.Tensor]:
        if not names:
            return {}
        made = self._made(self._adapted, names, seed, lambda: adapters.reset(self._adapted, names))
        for name, value in made.items():
            if not _is_filled(value):
                raise ParcompError(
                    f"{name} is on meta, where only LoRA's own matrices can start, and only in a way that "
                    "needs no base weights or data. Pass a saved adapter as weights=, or apply PEFT to a "
                    "model that holds its weights."
                )
            # PEFT's own writes are counted where it built the adapter on meta, and lost where it moved it.
            if ".lora_B." in name and self._writes.get(name, 0) not in (0, value._version):
                raise ParcompError(
                    f"{name} was given values while on meta, as by PeftModel.from_pretrained, and they are "
                    "lost. Pass the adapter's folder as weights=."
                )
        return made

    def _made(
        self, copy: nn.Module, names: list[str], seed: int, initialise: Callable[[], None]
    ) -> dict[str, torch.Tensor]:
        """These alone are made real, filled with a sentinel. On all others `initialise` does nothing."""
        places = {name: _place(copy, name) for name in names}
        blanks = {name: holder[key] for name, (holder, key) in places.items()}
        for name, (holder, key) in places.items():
            holder[key] = self._marked(blanks[name])
        try:
            with torch.no_grad(), seeded(seed, self._device):
                initialise()
            return {name: holder[key].detach() for name, (holder, key) in places.items()}
        finally:
            for name, (holder, key) in places.items():
                holder[key] = blanks[name]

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


def ruined_buffers(model: nn.Module) -> list[str]:
    """Those that are in no state dict, and further from what the initialiser gives than a cast explains."""
    saved = model.state_dict(keep_vars=True)
    held = {name: b for name, b in model.named_buffers() if name not in saved and not b.is_meta}
    if not held:
        return []
    initialiser, default = Initialiser(model, torch.device("cpu")), torch.get_default_dtype()

    def is_right(name: str, dtype: torch.dtype) -> bool:
        """transformers builds a model with its dtype as the default, and some tables are computed in that."""
        torch.set_default_dtype(dtype)
        try:
            right = initialiser.values([name], seed=0)[name]
        except ParcompError:  # The initialiser does not know it.
            return True
        finally:
            torch.set_default_dtype(default)
        return torch.allclose(held[name].detach().cpu(), right, rtol=1e-2, atol=1e-6)

    dtypes = torch.float32, torch.bfloat16, torch.float16
    return [name for name in held if not any(is_right(name, dtype) for dtype in dtypes)]


def _place(copy: nn.Module, name: str) -> tuple[dict[str, torch.Tensor], str]:
    path, _, key = name.rpartition(".")
    module = copy.get_submodule(path)
    return module._parameters if key in module._parameters else module._buffers, key  # type: ignore[return-value]


def _is_filled(value: torch.Tensor) -> bool:
    if value.is_meta:
        return False
    words = _WORDS.get(value.itemsize, torch.int64)
    sentinel = int.from_bytes([_SENTINEL_BYTE] * words.itemsize, "little", signed=True)
    parts = value.contiguous().view(-1).split(_CHECKED_AT_ONCE)
    # The device is waited for once: a large model has tens of thousands of parts.
    return not torch.stack([x.view(words).eq(sentinel).any() | x.isnan().any() for x in parts]).any()
