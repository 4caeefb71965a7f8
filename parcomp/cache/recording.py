"""Records what a model's code depends on, by watching which of it runs while it is traced."""

import gc
import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parcomp.cache import purity
from parcomp.cache.fingerprint import Fingerprints, digest
from parcomp.cache.folder import Uncacheable
from parcomp.cache.owners import Owner, is_users_operator, owner, owner_of_class, users_patch
from parcomp.cache.reads import Read, reads

_GET_VARIABLE, _LIST_VARIABLES = type(os.environ).__getitem__.__code__, type(os.environ).__iter__.__code__
_LOG = logging.Logger.handle.__code__
_IMPORTER = "<frozen importlib._bootstrap>"


class Recording:
    def __init__(self) -> None:
        self._doubt: str | None = None
        self._loaded = set(sys.modules)
        # By the code's id: whether it is followed, and its name.
        self._met: dict[int, tuple[bool, str, CodeType]] = {}
        self._ran: list[tuple[CodeType, dict[str, Any]]] = []
        self._called: set[str] = set()  # of the platform's functions, by followed code
        self._before: dict[Read, str] = {}
        self._variables: dict[str, str] = {}
        self._skipping: FrameType | None = None  # an import, or the handling of a log record
        self._is_users_import = False
        self._platform: set[str] = set()  # its modules whose code ran
        self._operators: set[str] = set()  # the user's

    @contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            self._doubt = "a profiler is running"
            yield
            return
        collect = gc.isenabled()
        with _Operators(collect, self._operators):
            _switch(self._notice, collect=False)
            try:
                yield
            finally:
                if sys.getprofile() != self._notice:
                    self._doubt = "it starts a profiler"
                _switch(None, collect)

    def dependencies(self, fingerprints: Fingerprints) -> dict[str, Any]:
        """What `still_hold` checks. `fingerprints` has been through the model."""
        if self._doubt:
            raise Uncacheable(self._doubt)
        if impure := sorted(x for x in self._called if not purity.is_pure(x) and x not in purity.QUESTIONS):
            raise Uncacheable(f"it calls {', '.join(impure)}")
        now = Fingerprints(local=True)
        changed = [".".join(read) for read, before in self._before.items() if read.digest(now) != before]
        changed += [name for name, before in self._variables.items() if _variable(name) != before]
        if changed:
            raise Uncacheable(f"it changes {changed[0]}")
        found: dict[Read, bool] = {}
        # The user's code comes last, since its reads are held to more.
        for code, namespace in sorted(self._ran, key=lambda ran: owner(ran[1]) is Owner.USER):
            found |= dict.fromkeys(reads(code, namespace), owner(namespace) is Owner.USER)
        digests = [[*read, read.digest(fingerprints, strict)] for read, strict in sorted(found.items())]
        for code, _ in self._ran:
            if id(code) not in fingerprints.codes:
                raise Uncacheable(f"it runs {self._met[id(code)][1]}, which cannot be reached from the model")
        # A module of the user's, or one that their code imports, must be loaded to be compared.
        users = {read.module for read, is_by_user in found.items() if is_by_user or read.is_users}
        late = sorted({read.module for read in found} - users - self._loaded)
        files = {name: getattr(sys.modules[name], "__file__", None) for name in late}
        parts = [self._met[id(code)][1] for code, namespace in self._ran if owner(namespace) is Owner.USER]
        parts += sorted(users | self._operators)
        return {
            "users": fingerprints.users or next(iter(parts), None) or users_patch(sorted(self._platform)),
            "platform": sorted(self._platform),
            "globals": digests,
            "imported": {name: [file, _contents(file)] for name, file in files.items() if file},
            "variables": dict(sorted(self._variables.items())),
            "answers": {name: repr(ask()) for name, ask in purity.QUESTIONS.items() if name in self._called},
        }

    def _notice(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if self._skipping is not None:
                if event == "return":
                    self._leave(frame)
            elif event == "call":
                self._enter(frame)
            elif event == "c_call" and self._is_followed(frame):
                self._called.add(purity.name_of_builtin(argument))
        except Exception as error:
            self._doubt = str(error) if isinstance(error, Uncacheable) else repr(error)

    def _leave(self, frame: FrameType) -> None:
        if self._is_users_import and frame.f_code.co_name == "_find_and_load":
            name = frame.f_locals["name"]
            if sys.modules.get(name) is None:
                self._doubt = f"it fails to import {name}, which may be there next time"
        if frame is self._skipping:
            self._skipping = None

    def _is_followed(self, frame: FrameType | None) -> bool:
        return frame is not None and self._met.get(id(frame.f_code), (False,))[0]

    def _enter(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if id(code) not in self._met:
            whose = owner(namespace)
            name = f"{namespace.get('__name__')}.{code.co_qualname}"
            self._met[id(code)] = whose is not Owner.PLATFORM, name, code
            if whose is Owner.PLATFORM:
                self._platform.add(str(namespace.get("__name__")))
            else:
                self._ran.append((code, namespace))
            # An entry describes the globals as they are after the trace, which must then be as they were.
            for read in reads(code, namespace) if whose is Owner.USER else ():
                if (read.is_users or read.module == "builtins") and read not in self._before:
                    self._before[read] = read.digest(Fingerprints(local=True))
        is_followed, name, _ = self._met[id(code)]
        if is_followed:
            return
        if code is _LOG or code.co_filename == _IMPORTER:
            self._skipping, caller = frame, frame.f_back
            self._is_users_import = (
                code is not _LOG and owner(caller.f_globals if caller else {}) is Owner.USER
            )
        elif code is _GET_VARIABLE:
            key = os.fsdecode(frame.f_locals["key"])
            self._variables.setdefault(key, _variable(key))
        elif code is _LIST_VARIABLES:
            self._doubt = "it lists the environment's variables"
        elif self._is_followed(frame.f_back):
            self._called.add(name)


def users_part(dependencies: dict[str, Any]) -> str | None:
    """Something of the user's that took part in a recording, or that would if it were made now."""
    return dependencies["users"] or users_patch(dependencies["platform"])


def still_hold(dependencies: dict[str, Any], fingerprints: Fingerprints) -> str | None:
    """The first of a recording's dependencies that has changed, if any has."""
    for name, before in dependencies["variables"].items():
        if _variable(name) != before:
            return f"the variable {name}"
    for name, before in dependencies["answers"].items():
        if repr(purity.QUESTIONS[name]()) != before:
            return f"{name}()"
    # A library's module that is yet to be imported is what its file says.
    unloaded = {name: x for name, x in dependencies["imported"].items() if name not in sys.modules}
    for file, before in unloaded.values():
        if _contents(file) != before:
            return str(file)
    for module, name, before in dependencies["globals"]:
        if module not in unloaded and Read(module, name).digest(fingerprints) != before:
            return f"{module}.{name}"
    return None


def _variable(name: str) -> str:
    """A digest, since the value may be a secret."""
    return digest([repr(os.environ.get(name))])


def _contents(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _is_torch_patched() -> bool:
    """Whether the user's code may run inside one of torch's functions."""
    members = (x for holder in (torch, torch.nn.functional, torch.Tensor) for x in vars(holder).values())
    return any(type(x) is FunctionType and owner(x.__globals__) is Owner.USER for x in members)


def _may_call_back(value: Any) -> bool:
    """Whether a torch function that is given this may run code that is not torch's."""
    if type(value) in (tuple, list, dict):
        return any(map(_may_call_back, value.values() if type(value) is dict else value))
    return callable(value) or owner_of_class(type(value)) is not Owner.PLATFORM


def _switch(recorder: Any, collect: bool) -> None:
    """Garbage is collected only while nothing is recorded, or its finalisers would pass for the model."""
    gc.disable()
    sys.setprofile(recorder)
    if collect:
        gc.enable()


class _Operators(TorchFunctionMode):
    """Nearly all of a trace's time is spent inside torch's operators, where there is nothing to record."""

    def __init__(self, collect: bool, users: set[str]) -> None:
        super().__init__()
        self._users = users
        self._collect, self._skip = collect, not _is_torch_patched()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = sys.getprofile()
        if type(func).__module__ == "torch._ops" and is_users_operator(str(func)):
            self._users.add(str(func))
        # Others' functions can ask to be dispatched too.
        is_torchs = type(func) is not FunctionType or func.__globals__["__name__"].startswith("torch.")
        if recorder is None or not (self._skip and is_torchs):
            return func(*args, **kwargs or {})
        _switch(None, self._collect)
        try:
            if _may_call_back((args, kwargs)):
                _switch(recorder, collect=False)
            return func(*args, **kwargs or {})
        finally:
            _switch(recorder, collect=False)
