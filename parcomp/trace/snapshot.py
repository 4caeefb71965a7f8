"""Tells quickly that none of many Python objects has changed, so that a call need not read them again."""

import operator
from collections.abc import Callable, Collection, Iterable
from itertools import chain


class Snapshot:
    """Compares by identity, in loops that run in C. It may see a change where the values are still equal."""

    def __init__(
        self, objects: Iterable[object], containers: Iterable[Collection[object]], facts: Callable[[], object]
    ) -> None:
        """Watches the objects' attributes, the containers' items, and whatever `facts` returns."""
        self._objects = list(objects)
        self._attributes = list(map(vars, self._objects))
        watched = [*self._attributes, *containers]
        self._empty = [x for x in watched if not x]
        self._filled = [x for x in watched if x]
        self._filled += [dict.values(x) for x in self._filled if isinstance(x, dict)]
        self._lengths = list(map(len, self._filled))
        self._items = list(chain.from_iterable(self._filled))
        self._read_facts, self._facts = facts, facts()

    def holds(self) -> bool:
        return (
            all(map(operator.is_, map(vars, self._objects), self._attributes))
            and not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._filled), self._items))
            and self._read_facts() == self._facts
        )
