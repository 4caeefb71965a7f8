"""Digests of Python objects as they are in memory: data by value, and functions by their bytecode.

A function's globals are left out, since only those of the functions that ran matter (`reads.py`).
"""

import collections
import copyreg
import hashlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch
from torch.autograd.function import FunctionMeta

from parcomp.cache import purity
from parcomp.cache.folder import Uncacheable
from parcomp.cache.owners import Owner, owner, owner_of_class
from parcomp.cache.parts import ATOMS, additions, essence, patches, slots, surface

# What Python and torch note on a class, a module or a function for themselves.
_INCIDENTAL = frozenset(
    (
        *("__dict__", "__weakref__", "__doc__", "__annotations__", "__slotnames__", "_abc_impl"),
        *(
            "__dataclass_params__",
            "__orig_bases__",
            "__parameters__",
            "__builtins__",
            "__spec__",
            "__loader__",
        ),
        *("__cached__", "__warningregistry__", "_value2member_map_", "__signature__"),
        "_torchdynamo_wrapper_id",
    )
)
# Reading more than this would take longer than tracing.
_MOST_OBJECTS, MOST_BYTES = 2_000_000, 2**26


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        raise Uncacheable(f"it reaches a {type(tensor).__name__} that is not the model's own")
    if tensor.nbytes > MOST_BYTES:
        raise Uncacheable(f"it reaches a constant of {tensor.nbytes} bytes")
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


class Fingerprints:
    """Classes, modules and code are read once, so an instance serves one moment only.

    With `local`, digests compare within this process alone, and can be taken while torch is tracing.
    """

    def __init__(self, local: bool = False) -> None:
        self.local = local
        self.codes: dict[int, tuple[types.CodeType, str]] = {}  # all that was met
        self.tensors: list[torch.Tensor] = []  # all whose values were read
        self.users: str | None = None  # the first function, class or module of the user's that was met
        self._namespaces: dict[int, tuple[str, list[Any]]] = {}

    def of(self, value: Any, strict: bool = True, copied: Mapping[int, Any] | None = None) -> str:
        """Unless `strict`, an object that shows no state counts by its type.

        `copied` has stand-ins by id. They apply where `copy.deepcopy` reaches, so not inside a function.
        """
        walk = _Walk(self, copied or {})
        walk.add(value, strict)
        parts, pending = walk.parts, list(walk.namespaces)
        numbers = {id(namespace): i for i, namespace in enumerate(pending)}
        for namespace in pending:
            own, others = self._namespace(namespace)
            for other in (other for other in others if id(other) not in numbers):
                numbers[id(other)] = len(pending)
                pending.append(other)
            parts += (own, str([numbers[id(other)] for other in others]))
        return digest(parts)

    def code(self, code: types.CodeType) -> str:
        if id(code) not in self.codes:
            walk = _Walk(self, {})
            walk.add(code.co_consts, True)
            shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
            names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
            # A trace's nodes say which line they came from.
            place = code.co_filename, code.co_qualname, code.co_firstlineno, code.co_linetable
            body = repr((code.co_code, code.co_exceptiontable, shape, names, place))
            self.codes[id(code)] = code, digest([body, *walk.parts])
        return self.codes[id(code)][1]

    def _namespace(self, holder: Any) -> tuple[str, list[Any]]:
        """The digest of a class or a module, and the others that it refers to."""
        if id(holder) not in self._namespaces:
            walk, members = _Walk(self, {}), dict(vars(holder))
            is_class = isinstance(holder, type)
            whose = owner_of_class(holder) if is_class else owner(members)
            walk.parts.append(f"{holder.__module__}.{holder.__qualname__}" if is_class else holder.__name__)
            if whose is Owner.USER:
                self.users = self.users or walk.parts[0]
            if whose is Owner.USER or not self.local:
                if is_class and (whose is not Owner.PLATFORM or holder is torch.Tensor):
                    walk.add((type(holder), holder.__bases__), False)
                elif whose is not Owner.USER:
                    members = patches(members) if is_class else surface(members)
                for name in sorted(members.keys() - _INCIDENTAL):
                    walk.parts.append(name)
                    walk.add(members[name], whose is Owner.USER)
            self._namespaces[id(holder)] = digest(walk.parts), walk.namespaces
        return self._namespaces[id(holder)]


class _Walk:
    """Spells one object out as a list of words, from which it could be told from any other."""

    def __init__(self, fingerprints: Fingerprints, copied: Mapping[int, Any]) -> None:
        self._fingerprints, self._copied = fingerprints, copied
        self.parts: list[str] = []
        self.namespaces: list[Any] = []
        # Each with the object itself, so that no other takes its id.
        self._seen: dict[tuple[int, bool], tuple[str, Any]] = {}

    def add(self, value: Any, strict: bool) -> None:
        kind, parts = type(value), self.parts
        if kind in ATOMS:
            parts.append(repr(value))
        elif kind is bytes:
            parts.append(f"bytes {hashlib.sha256(value).hexdigest()}")
        elif kind is tuple:
            self._add_all("tuple", value, strict)
        elif kind is frozenset or kind is set:
            members = (self._fingerprints.of(x, strict, self._copied) for x in value)
            self._add_all(kind.__name__, sorted(members), strict)
        elif kind is types.CodeType:
            parts.append(self._fingerprints.code(value))
        elif issubclass(kind, type | types.ModuleType):
            self._add_namespace(value)
        elif (place := (id(value), bool(self._copied))) in self._seen:
            parts.append(self._seen[place][0])
        elif len(self._seen) > _MOST_OBJECTS:
            raise Uncacheable(f"it reaches more than {_MOST_OBJECTS} objects")
        else:
            self._seen[place] = f"object {len(self._seen)}", value
            self._add_object(self._copied.get(id(value), value), strict)

    def _add_namespace(self, value: Any) -> None:
        if (id(value), False) not in self._seen:
            self._seen[id(value), False] = f"namespace {len(self.namespaces)}", value
            self.namespaces.append(value)
        self.parts.append(self._seen[id(value), False][0])

    def _add_all(self, title: str, values: Any, strict: bool) -> None:
        self.parts.append(f"{title} {len(values)}")
        for value in values:
            self.add(value, strict)

    def _add_shared(self, title: str, values: Any, strict: bool) -> None:
        copied, self._copied = self._copied, {}
        self._add_all(title, values, strict)
        self._copied = copied

    def _add_object(self, value: Any, strict: bool) -> None:
        kind = type(value)
        if value is sys.modules:
            self._add_opaque(value, strict)
        elif kind is tuple or kind is list:
            self._add_all(kind.__name__, value, strict)
        elif kind in (dict, types.MappingProxyType) or (kind is collections.OrderedDict and not vars(value)):
            self._add_all(kind.__name__, [x for pair in value.items() for x in pair], strict)
        elif kind is types.FunctionType:
            self._add_function(value, strict)
        elif kind is types.CellType:
            self._add_all("cell", [] if value == types.CellType() else [value.cell_contents], strict)
        elif kind is types.MethodType:
            self._add_all("method", (value.__func__, value.__self__), strict)
        elif kind is types.BuiltinFunctionType:
            name, bound = purity.name_of_builtin(value), value.__self__
            if strict and not purity.is_pure(name):
                raise Uncacheable(f"it holds {name}")
            is_method = not isinstance(bound, types.ModuleType) and not name.startswith("torch.")
            is_method |= isinstance(bound, torch.Tensor | FunctionMeta)  # From torch 2.14, `apply` is one.
            self._add_shared(name, [bound] if is_method else [], strict)
        elif issubclass(kind, torch.Tensor):
            self._add_tensor(value, strict)
        elif (contents := essence(value)) is not None:
            self._add_shared(kind.__name__, (kind, *contents, additions(value)), strict)
        else:
            self._add_instance(value, strict or owner_of_class(kind) is Owner.USER)

    def _add_function(self, function: types.FunctionType, strict: bool) -> None:
        namespace = function.__globals__
        module, is_users = str(namespace.get("__name__")), owner(namespace) is Owner.USER
        if is_users:
            self._fingerprints.users = self._fingerprints.users or f"{module}.{function.__qualname__}"
        own = {name: x for name, x in vars(function).items() if name not in _INCIDENTAL}
        held = function.__defaults__, function.__kwdefaults__, function.__closure__, own
        # Globals are looked up by the module's name, which a second copy of that module has too.
        home = module, getattr(sys.modules.get(module), "__dict__", None) is namespace, function.__qualname__
        self._add_shared("function", (function.__code__, home, *held), strict or is_users)

    def _add_tensor(self, tensor: torch.Tensor, strict: bool) -> None:
        if self._fingerprints.local:
            self.parts.append(f"tensor {id(tensor)}")
        else:
            self._fingerprints.tensors.append(tensor)
            form = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad
            self._add_all("tensor", (form, tensor.is_meta or tensor_bytes(tensor), vars(tensor)), strict)

    def _add_instance(self, value: Any, strict: bool) -> None:
        """By what `copy` would take of it, and by its attributes, of which that may leave some out."""
        kind = type(value)
        if isinstance(value, numpy.ndarray) and value.nbytes > MOST_BYTES:
            raise Uncacheable(f"it reaches an array of {value.nbytes} bytes")
        # First, since asking for them can make them, which then shows in a copy.
        self.add(getattr(value, "__dict__", None), strict)
        self.add(slots(value), strict)
        try:
            reducer: Any = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            reduced = None
        if isinstance(reduced, tuple):
            items = (list(x or ()) for x in reduced[3:5])
            self._add_all("instance", (kind, *reduced[:3], *items), strict)
        elif reduced and kind.__module__.partition(".")[0] in ("builtins", "numpy"):
            self._add_all("named", (kind, reduced), strict)
        else:
            # One that is copied by its name, as a communicator is, may still answer otherwise on each rank.
            self._add_opaque(value, strict)

    def _add_opaque(self, value: Any, strict: bool) -> None:
        if strict:
            raise Uncacheable(f"it reaches a {type(value).__qualname__}, whose state cannot be read")
        self._add_all("opaque", [type(value)], strict)
