"""Plain values and trees of them as JSON. Reading them back imports nothing and runs no code."""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Any

import torch

from parcomp.cache.fingerprint import Fingerprints
from parcomp.cache.folder import Uncacheable
from parcomp.torch_private import pytree
from parcomp.trace.signature import register_dataclass

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.namedtuple)


def encode(value: Any, other: Callable[[Any], list[Any] | None] = lambda value: None) -> Any:
    """A JSON list starts with a tag. `other` encodes further kinds, under tags of its own."""
    if value is None or type(value) in (bool, int, str, float):
        return value
    if (found := other(value)) is not None:
        return found
    if type(value) is tuple or isinstance(value, list):
        return ["tuple" if type(value) is tuple else "list", *(encode(x, other) for x in value)]
    if isinstance(value, _TORCH_CONSTANTS):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if type(value) is complex:
        return ["complex", value.real, value.imag]
    if type(value) is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, enum.Enum):
        return ["member", name_of(type(value)), value.name]
    if isinstance(value, type):
        return ["class", name_of(value)]
    raise Uncacheable(f"a {type(value).__name__} cannot be written down")


def decode(data: Any, other: Callable[..., Any] | None = None) -> Any:
    if not isinstance(data, list):
        return data
    match data:
        case ["tuple", *items]:
            return tuple(decode(x, other) for x in items)
        case ["list", *items]:
            return [decode(x, other) for x in items]
        case ["torch", name] if isinstance(vars(torch)[name], _TORCH_CONSTANTS):
            return vars(torch)[name]
        case ["device", name]:
            return torch.device(name)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["member", kind, name]:
            return named(kind).__members__[name]
        case ["class", kind]:
            return named(kind)
    assert other is not None
    return other(*data)


def name_of(kind: Any) -> list[str]:
    name = [kind.__module__, kind.__qualname__]
    if named(name) is not kind:
        raise Uncacheable(f"{kind.__qualname__} cannot be found by its name")
    return name


def named(name: list[str]) -> Any:
    """A class of a module that is loaded, or None."""
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def describe_tree(tree: Any) -> object:
    """A tree's structure as objects, with the functions that take it apart."""
    if tree.is_leaf():
        return None
    node = pytree.SUPPORTED_NODES[tree.type]
    return (
        tree.type,
        node.flatten_fn,
        node.unflatten_fn,
        tree.context,
        list(map(describe_tree, tree.children())),
    )


def encode_tree(tree: Any) -> Any:
    if tree.is_leaf():
        return None
    children = list(map(encode_tree, tree.children()))
    return [name_of(tree.type), _flattener(tree.type), encode(tree.context), children]


def decode_tree(data: Any) -> Any:
    if data is None:
        return pytree.tree_structure(0)
    name, flattener, context, children = data
    kind = named(name)
    if kind not in pytree.SUPPORTED_NODES and dataclasses.is_dataclass(kind):
        register_dataclass(kind)
    if _flattener(kind) != flattener:
        raise Uncacheable(f"{name[1]} is taken apart in another way")
    return pytree.TreeSpec(kind, decode(context), list(map(decode_tree, children)))


def _flattener(kind: Any) -> str:
    return (
        ""
        if kind in _CONTAINERS
        else Fingerprints().of(pytree.SUPPORTED_NODES[kind].flatten_fn, strict=False)
    )
