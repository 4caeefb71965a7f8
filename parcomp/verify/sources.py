"""The two ways to make a model, from a config and from a factory. Both pickle, so every rank can use them."""

import importlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from parcomp.errors import ParcompError
from parcomp.pretrained.isolation import isolated

#: One call, as `compile` takes it: a tuple of arguments or a dict of keywords.
Example = tuple[Any, ...] | dict[str, Any]


@dataclass(frozen=True)
class Configured:
    """A transformers class with a config. Its weights are random."""

    architecture: type[nn.Module]
    config: Any

    def build(self) -> tuple[nn.Module, None]:
        try:
            with isolated():
                return self.architecture(self.config), None
        except Exception as error:
            raise ParcompError(f"cannot build {self.architecture.__name__}: {_describe(error)}") from error

    def on_meta(self) -> nn.Module:
        with torch.device("meta"):
            return self.build()[0]

    def weightless(self) -> tuple[nn.Module, None]:
        return self.on_meta(), None


@dataclass(frozen=True)
class Factory:
    """`module:name`, where `module` is installed or lies in `folder`."""

    module: str
    name: str
    folder: str

    def build(self) -> tuple[nn.Module, Example | None]:
        factory = self._find()
        try:
            made = factory()
        except (Exception, SystemExit) as error:
            raise ParcompError(f"{self} raised {_describe(error)}") from error
        model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise ParcompError(
                f"{self} returned a {type(model).__name__}. Return a torch.nn.Module, or (module, example)."
            )
        if not isinstance(example, tuple | Mapping | None):
            raise ParcompError(
                f"{self} returned a {type(example).__name__} as its example. "
                "Return a tuple of arguments or a dict of keywords."
            )
        return model, dict(example) if isinstance(example, Mapping) else example

    def weightless(self) -> tuple[nn.Module, Example | None]:
        """With parameters on meta, unless the factory needs their values. Its other tensors stay real."""
        self._find()
        with suppress(ParcompError), register_module_parameter_registration_hook(_drop_values):
            return self.build()
        return self.build()

    def _find(self) -> Any:
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        try:
            module = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise ParcompError(f"cannot import {self.module}: {_describe(error)}") from error
        factory = getattr(module, self.name, None)
        if not callable(factory) or isinstance(factory, nn.Module):
            raise ParcompError(
                f"{self.module} has no function {self.name!r}. Name one that takes no arguments and returns "
                "a model, or (model, example)."
            )
        return factory

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


Source = Configured | Factory


def _drop_values(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """In place, so that a parameter which is registered twice stays one."""
    if type(parameter) is nn.Parameter and not parameter.is_meta:
        blank = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        vars(blank).update(vars(parameter))
        torch.utils.swap_tensors(parameter, blank)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"
