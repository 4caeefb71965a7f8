"""Which parts of an object its fingerprint takes, where that is not simply all of them."""

import contextlib
import contextvars
import enum
import functools
import logging
import os
import types
import weakref
from typing import Any

import torch

from parcomp.cache.folder import Uncacheable
from parcomp.cache.owners import Owner, owner, owner_of_class

ATOMS = frozenset((type(None), bool, int, float, complex, str, type(...), range, torch.dtype, torch.device))
_NAMED = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_MEMOISED = type(functools.cache(len))
# What `enum` and `logging` keep on their objects for themselves.
_BOOKKEEPING = {"__objclass__", "_inverted_"}
_OF_A_LOGGER = {*vars(logging.Logger("")), "manager"}


def patches(members: dict[str, Any]) -> dict[str, Any]:
    """The methods that others have put on one of the platform's classes."""
    methods = {name: x.__wrapped__ if type(x) is _MEMOISED else x for name, x in members.items()}
    functions = {name: x for name, x in methods.items() if type(x) is types.FunctionType}
    return {name: x for name, x in functions.items() if owner(x.__globals__) is not Owner.PLATFORM}


def surface(members: dict[str, Any]) -> dict[str, Any]:
    """What `getattr` on a library's module is likely to be after, and whatever the user has put there."""
    found: dict[str, Any] = {}
    for name, value in members.items():
        if isinstance(value, types.FunctionType) and owner(value.__globals__) is not Owner.USER:
            found[name] = value.__code__
        elif isinstance(value, type) and owner_of_class(value) is not Owner.USER:
            found[name] = value.__qualname__
        elif not name.startswith("_") and (type(value) in ATOMS or callable(value)):
            found[name] = value
    return found


def essence(value: Any) -> tuple[Any, ...] | None:
    """What matters of the objects that `copy` cannot take apart, or that hold more than matters."""
    kind = type(value)
    if kind in _NAMED:
        return (value.__qualname__,)
    if issubclass(kind, staticmethod | classmethod):
        return (value.__func__,)
    if issubclass(kind, property):
        return value.fget, value.fset, getattr(value, "__dict__", None)
    if kind is functools.cached_property:
        return (value.func,)
    if kind is _MEMOISED:
        if owner(getattr(value.__wrapped__, "__globals__", {"__name__": "builtins"})) is Owner.USER:
            raise Uncacheable(f"{value.__qualname__} remembers its results, which cannot be read")
        return (value.__wrapped__,)
    if issubclass(kind, weakref.ref):
        return (value(),)
    if kind is contextvars.ContextVar:
        return value.name, contextvars.copy_context().run(lambda: _current(value))
    if issubclass(kind, enum.Enum):
        return value.name, value.value
    if issubclass(kind, logging.Logger):
        return value.level, value.getEffectiveLevel()
    if value is os.environ:
        return ()
    if owner_of_class(kind) is Owner.USER:
        return None
    # An operator is in the graph by name, and what is registered for it is looked up afresh.
    if kind is torch.library.CustomOpDef or kind.__module__ in ("torch._ops", "typing", "types"):
        return None if kind is types.SimpleNamespace else (repr(value),)
    return (
        (value.name, value.default) if kind.__module__ == "dataclasses" and kind.__name__ == "Field" else None
    )


def additions(value: Any) -> tuple[Any, ...]:
    """The attributes that an object has beside its essence, where its class or its maker can give it any."""
    is_logger = isinstance(value, logging.Logger)
    if not (is_logger or isinstance(value, enum.Enum) or owner_of_class(type(value)) is Owner.USER):
        return ()
    known = _OF_A_LOGGER if is_logger else _BOOKKEEPING
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name not in known}, slots(value)


def slots(value: Any) -> tuple[Any, ...]:
    """The name and value of each slot that is set."""
    found = []
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found.append((name, member.__get__(value)))
    return tuple(found)


def _current(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []
