"""Which of Python's and torch's functions a cached trace may have called.

One that reads the clock, a file or the rank could answer otherwise next time. Those not listed count as such.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed

from parcomp.cache.owners import is_misnamed

# Questions without arguments, which are asked again before an entry is used.
QUESTIONS: dict[str, Callable[[], object]] = {
    f"{question.__module__}.{question.__name__}": question
    for question in (
        torch.cuda.is_available,
        torch.distributed.is_available,
        getattr(torch.distributed, "is_initialized", torch.distributed.is_available),
        torch.backends.mha.get_fastpath_enabled,
    )
}

_PURE_PACKAGES = frozenset(
    (
        *(
            "abc",
            "bisect",
            "builtins",
            "cmath",
            "collections",
            "collections_abc",
            "contextlib",
            "contextvars",
        ),
        *(
            "copy",
            "copyreg",
            "dataclasses",
            "enum",
            "fractions",
            "functools",
            "heapq",
            "inspect",
            "itertools",
        ),
        *("logging", "math", "numbers", "operator", "re", "sre", "statistics", "string", "textwrap", "types"),
        *("typing", "warnings", "weakref", "weakrefset", "numpy", "torch", "sympy", "mpmath", "parcomp"),
    )
)
_PURE = (
    *("os.getenv", "os._Environ.__getitem__", "_thread.RLock", "_thread.lock", "_thread.get_ident"),
    *("sys._getframe", "sys.intern", "sys.exc_info"),
)
_IMPURE = (
    *(
        f"builtins.{name}"
        for name in ("breakpoint", "eval", "exec", "globals", "input", "open", "__import__")
    ),
    *(f"torch.{name}" for name in ("accelerator", "backends", "cpu", "cuda", "distributed", "hub", "mps")),
    *(
        f"torch.{name}"
        for name in ("random", "serialization", "xpu", "get_num_threads", "utils._config_module")
    ),
    *(
        "torch._C._distributed_c10d",
        "torch._VariableFunctionsClass.from_file",
        "numpy.random",
        "numpy.fromfile",
    ),
    *("inspect.getsource", "logging.Logger.isEnabledFor", "logging.Logger.getEffectiveLevel"),
)


def is_pure(name: str) -> bool:
    """`name` is a function's module and qualified name."""

    def is_among(names: tuple[str, ...]) -> bool:
        return any(f"{name}.".startswith(f"{other}.") for other in names)

    is_known = name.partition(".")[0].lstrip("_") in _PURE_PACKAGES or name.startswith("namedtuple_")
    return is_among(_PURE) or (is_known and not is_among(_IMPURE))


def name_of_builtin(function: Any) -> str:
    """A method written in C is named after the class that defines it, and not that of its object."""
    bound = function.__self__
    if bound is None or isinstance(bound, ModuleType):
        return f"{function.__module__ or getattr(bound, '__name__', 'builtins')}.{function.__qualname__}"
    kinds = (*(bound.__mro__ if isinstance(bound, type) else ()), *type(bound).__mro__)
    for kind in kinds:
        if getattr(vars(kind).get(function.__name__), "__objclass__", None) is kind:
            return f"{_home(kind)}.{kind.__qualname__}.{function.__name__}"
    if isinstance(bound, type):
        return f"{_home(bound)}.{function.__qualname__}"
    return f"{function.__module__}.{function.__name__}"


def _home(kind: type) -> str:
    return "<extension>" if is_misnamed(kind) else kind.__module__
