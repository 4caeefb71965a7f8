"""The globals that the code of a trace can read, found in its bytecode, and their digests."""

import builtins
import dis
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

from parcomp.cache.fingerprint import Fingerprints
from parcomp.cache.folder import Uncacheable
from parcomp.cache.owners import Owner, is_guard, owner

_WHOLE = ""
_REGISTRATION_HOOKS = "torch.nn.modules.module", "_global_module_registration_hooks"


class Read(NamedTuple):
    """A name in a module. An empty name is the module itself, handed to code that may take anything."""

    module: str
    name: str

    def digest(self, fingerprints: Fingerprints, strict: bool = False) -> str:
        module = sys.modules.get(self.module)
        if module is None:
            return "not loaded"
        if self.name == _WHOLE:
            return fingerprints.of(module, strict)
        if self.name not in vars(module):
            return "absent"
        value = vars(module)[self.name]
        if self == _REGISTRATION_HOOKS:  # The first compile adds one.
            value = [hook for hook in value.values() if not is_guard(hook)]
        if module is builtins and type(value) is BuiltinFunctionType:
            strict = False  # A call of `open` is seen as it happens, so naming it does no harm.
        return f"module {value.__name__}" if _is_loaded(value) else fingerprints.of(value, strict)

    @property
    def is_users(self) -> bool:
        return owner(vars(sys.modules[self.module])) is Owner.USER


def reads(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Read]:
    """All that any branch of the code names. `namespace` is its globals."""
    home = sys.modules.get(namespace.get("__name__", ""))
    for start, *names in _chains(code, namespace.get("__package__"), owner(namespace) is Owner.USER):
        if not start and names[0] not in namespace:
            yield from _follow(builtins, names)
        if not start and (home is None or vars(home) is not namespace):
            if names[0] in namespace or not hasattr(builtins, names[0]):
                raise Uncacheable(f"{code.co_qualname} has globals that are no module's")
        elif (module := sys.modules.get(start) if start else home) is not None:
            yield from _follow(module, names)


def _follow(module: ModuleType, names: list[str]) -> Iterator[Read]:
    for name in names:
        if name == "__dict__":
            break
        value: Any = vars(module).get(name)
        # Whether a package shows its submodule depends only on what has been imported.
        if not _is_loaded(value) or value.__name__ != f"{module.__name__}.{name}":
            yield Read(module.__name__, name)
        if not _is_loaded(value):
            return
        module = value
    yield Read(module.__name__, _WHOLE)


def _is_loaded(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and sys.modules.get(value.__name__) is value


def _chains(code: CodeType, package: str | None, with_imports: bool) -> list[list[str]]:
    """Each dotted name, after the module in which it starts, or after "" if that is the code's own.

    `with_imports` adds one for each module that is imported, even if nothing is taken from it.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    imported: dict[str, list[list[str]]] = {}  # the locals that an import binds
    chains: list[list[str]] = []
    growing: list[list[str]] = []
    source = ""
    for index, step in enumerate(steps):
        action, name = step.opname, step.argval
        if action in ("LOAD_ATTR", "LOAD_METHOD"):
            growing = [[*chain, name] for chain in growing]
            continue
        if action == "IMPORT_NAME":
            level, members = (before.argval for before in steps[index - 2 : index])
            source = importlib.util.resolve_name("." * level + name, package) if level else name
            chains += [[source, "__name__"]] * with_imports
            growing = [] if members else [[source.partition(".")[0]]]
            # `import a.b as c` takes b out of a, as if by `from`.
            source = source if members else source.rpartition(".")[0]
            continue
        if action == "STORE_FAST" and steps[index - 1].opname in ("IMPORT_NAME", "IMPORT_FROM"):
            imported.setdefault(name, []).extend(growing)
        else:
            chains += growing
        growing = []
        if action in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            growing = [["", name]]
        elif action == "IMPORT_FROM":
            growing = [[source, name]]
        elif "LOAD_FAST" in action:
            # Newer Pythons load two at once, and an attribute that follows is the second's.
            *others, last = name if isinstance(name, tuple) else (name,)
            chains += [chain for other in others for chain in imported.get(other, ())]
            growing = list(imported.get(last, ()))
    return chains
