"""Whose code a module is, which decides how closely the cache looks at it."""

import enum
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

# The parts of torch that models are made of. The rest of it does the tracing.
_TORCH_LAYERS = ("torch.nn.", "torch.functional.", "torch.distributions.")
_TRACER = ("torch", "sympy", "mpmath", "parcomp")
_STANDARD = os.path.dirname(os.__file__) + os.sep


class Owner(enum.Enum):
    USER = "user"
    # Followed as the user's code is, but a lock or a handle among its globals is taken to be of no account.
    LIBRARY = "library"
    # Python and the tracer. Their versions stand for what they do.
    PLATFORM = "platform"


def owner(namespace: Mapping[str, Any]) -> Owner:
    """Of the module with these globals."""
    return _owner(str(namespace.get("__name__")), str(namespace.get("__file__") or ""))


def owner_of_class(kind: type) -> Owner:
    module = sys.modules.get(kind.__module__)
    if module is None:
        # A type written in C may name a module that cannot be imported.
        return Owner.PLATFORM if kind.__module__.partition(".")[0] == "torch" else Owner.USER
    return owner(vars(module))


@functools.cache
def _owner(name: str, file: str) -> Owner:
    package = name.partition(".")[0]
    if package in _TRACER:
        return Owner.LIBRARY if f"{name}.".startswith(_TORCH_LAYERS) else Owner.PLATFORM
    if package in ("transformers", "peft") or {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Owner.LIBRARY
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
    return Owner.PLATFORM if is_standard or name.startswith("namedtuple_") else Owner.USER
