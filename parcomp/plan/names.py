"""Answers a misspelt name with the nearest that exists."""

import difflib
from collections.abc import Collection, Iterable

from parcomp.errors import PlanError


def nearest(name: object, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    (found,) = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0)
    return spellings[found]


def check_names(names: Iterable[object], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise PlanError(
                f"{name!r} is not a {kind} field; the nearest is {nearest(name, known)!r}. "
                f"The fields are {', '.join(known)}."
            )
