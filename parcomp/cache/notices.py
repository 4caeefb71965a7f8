"""The warnings that an entry's making gave, so that its use gives them too."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parcomp.cache.structures import named


@contextmanager
def collecting() -> Iterator[list[Any]]:
    """Holds warnings back, whatever the filters say, and gives them at the end. The list is filled then."""
    notices: list[Any] = []
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield notices
    finally:
        for message, kind, file, line in dict.fromkeys(
            (str(w.message), w.category, w.filename, w.lineno) for w in caught
        ):
            notices.append(
                [message, [[base.__module__, base.__qualname__] for base in kind.__mro__], file, line]
            )
        repeat(notices)


def repeat(notices: list[Any]) -> None:
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())] if notices else []
    for message, lineage, file, line in notices:
        kind = next(x for x in map(named, lineage) if isinstance(x, type) and issubclass(x, Warning))
        home = next((module for module in modules if module.get("__file__") == file), {})
        registry = home.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, kind, file, line, home.get("__name__", file), registry)
