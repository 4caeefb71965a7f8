"""Where ranks leave word for each other when collectives cannot serve: the process group's key-value store.

The store's host may be the very node that has died, and a request to it then blocks for long. So a thread of
its own makes the requests, and nobody waits for that for more than a moment.
"""

import json
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_PATIENCE_S = 5.0

Note = dict[str, Any]


class Bulletin:
    """Lists of notes, by topic. A store that is lost takes no note and has none."""

    def __init__(self, store: dist.Store, job: str) -> None:
        """`job` is a name that no earlier job has had, since torchrun keeps its store over restarts."""
        # A connection serves one request at a time, and NCCL's set-up blocks in one until all ranks come.
        self._store: Any = dist.PrefixStore(job, store.clone())  # type: ignore[attr-defined]
        self.is_lost = False
        self._known: dict[str, dict[int, Note]] = {}
        self._requests: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None]
        self._requests = queue.SimpleQueue()
        self._overdue: threading.Event | None = None
        self._clerk = threading.Thread(target=self._serve, name="parcomp-bulletin", daemon=True)
        self._clerk.start()

    @property
    def is_silent(self) -> bool:
        return self.is_lost or (self._overdue is not None and not self._overdue.is_set())

    def post(self, topic: str, **note: Any) -> None:
        def request() -> None:
            self._store.set(f"{topic}/{self._store.add(f'{topic}/count', 1)}", json.dumps(note))

        self._ask(request)

    def read(self, topic: str) -> list[Note]:
        """All so far, in the order in which the store got them. Only new ones are fetched."""

        def request() -> None:
            count, known = self._count(topic), self._known.get(topic, {})
            if count == len(known):
                return
            keys = {n: f"{topic}/{n}" for n in range(1, count + 1) if n not in known}
            if not self._store.check(list(keys.values())):  # A note has its number before it is there.
                keys = {n: key for n, key in keys.items() if self._store.check([key])}
            notes = map(json.loads, self._store.multi_get(list(keys.values())) if keys else ())
            self._known[topic] = dict(sorted((known | dict(zip(keys, notes, strict=True))).items()))

        self._ask(request)
        return list(self._known.get(topic, {}).values())

    def clear(self, topic: str) -> None:
        """Takes a topic's notes out of the store. No other rank may be reading them."""

        def request() -> None:
            for key in (*range(1, self._count(topic) + 1), "count"):
                self._store.delete_key(f"{topic}/{key}")
            self._known.pop(topic, None)

        self._ask(request)

    def is_first(self, topic: str) -> bool:
        """True on one rank, of all that ask this."""
        counts: list[int] = []
        self._ask(lambda: counts.append(self._store.add(f"{topic}/claims", 1)))
        return counts == [1]

    def close(self) -> None:
        self._requests.put(None)
        if not self.is_silent:
            self._clerk.join(_PATIENCE_S)
        self.is_lost = True

    def _count(self, topic: str) -> int:
        """Adding zero would read it too, but a store that is a file grows with every write."""
        key = f"{topic}/count"
        return int(self._store.get(key)) if topic in self._known or self._store.check([key]) else 0

    def _ask(self, request: Callable[[], None]) -> None:
        if not self.is_silent:
            self._requests.put((request, done := threading.Event()))
            if not done.wait(_PATIENCE_S):
                self._overdue = done

    def _serve(self) -> None:
        while asked := self._requests.get():
            request, done = asked
            try:
                request()
            except RuntimeError:
                self.is_lost = True
            done.set()
