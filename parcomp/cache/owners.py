"""Whose code a module is, which decides how closely the cache looks at it, and what it reuses a trace for."""

import enum
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

# The parts of torch that models are made of. The rest of it does the tracing.
_TORCH_LAYERS = ("torch.nn.", "torch.functional.", "torch.distributions.")
_TRACER = ("torch", "sympy", "mpmath", "parcomp")
# transformers, PEFT, and those of their and torch's dependencies that a forward can meet.
_LIBRARIES = (
    *("transformers", "peft", "accelerate", "huggingface_hub", "safetensors", "tokenizers"),
    *("numpy", "packaging", "typing_extensions", "tqdm", "triton", "kernels"),
)
_OPERATORS = ("aten", "prims", "parcomp", "parcomp_trace", "transformers")
_INSTALLERS = ("parcomp.guards", "parcomp.generation", "parcomp.pretrained.saving")
# Python's places for how errors are shown, which test runners and loggers fill.
_REPORTERS = ("threading.excepthook", "warnings.showwarning", "warnings.formatwarning")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of a class's `__flags__`


class Owner(enum.Enum):
    # All that is not named above, however it was installed.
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
    return Owner.USER if is_misnamed(kind) else owner(vars(module))


def is_misnamed(kind: type) -> bool:
    """`make_dataclass` says that its classes are from `types`, and extensions say theirs are `builtins`."""
    home = kind.__module__
    if home not in sys.stdlib_module_names or not kind.__flags__ & _HEAP_TYPE:
        return False
    if home != "builtins" and kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    members = getattr(sys.modules.get(home), "__dict__", {})
    is_there = members.get(kind.__name__) is kind or any(x is kind for x in members.values())
    return not is_there and kind.__qualname__.partition(".")[0] not in members


def is_guard(value: object) -> bool:
    """A method or hook that `compile` installs, and that has no part in a forward."""
    return callable(value) and getattr(value, "__module__", None) in _INSTALLERS


def is_users_operator(name: str) -> bool:
    """`name` starts with the operator's namespace and a dot."""
    return name.partition(".")[0] not in _OPERATORS


def users_patch(modules: Iterable[str]) -> str | None:
    """A function or class of the user's that stands in one of these modules, or in one of their classes."""
    for module in modules:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if f"{module}.{name}" in _REPORTERS:
                continue
            is_own_class = issubclass(type(value), type) and value.__module__ == module
            if any(map(_is_users_callable, (value, *(vars(value).values() if is_own_class else ())))):
                return f"{module}.{name}"
    return None


def _is_users_callable(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return owner(value.__globals__) is Owner.USER
    if kind is staticmethod or kind is classmethod:
        return _is_users_callable(value.__func__)
    if kind is property or kind is functools.partial:
        return _is_users_callable(value.fget if kind is property else value.func)
    return callable(value) and owner_of_class(value if issubclass(kind, type) else kind) is Owner.USER


@functools.cache
def _owner(name: str, file: str) -> Owner:
    package = name.partition(".")[0]
    if package in _TRACER:
        return Owner.LIBRARY if f"{name}.".startswith(_TORCH_LAYERS) else Owner.PLATFORM
    is_installed = bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))
    if package in _LIBRARIES:
        # A checkout is there to be edited, and a script may happen to have one of these names.
        return Owner.LIBRARY if is_installed or not file else Owner.USER
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
    is_platform = (is_standard and not is_installed) or name.startswith("namedtuple_")
    return Owner.PLATFORM if is_platform else Owner.USER
