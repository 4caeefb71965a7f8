"""Ranks agree through the process group's key-value store, with no collective.

So a thread may do it while training goes on, and a rank that never comes is named and not waited for.
"""

import contextlib
import json
import math
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.runtime import watchdog
from parcomp.runtime.journal import Steps, name_ranks
from parcomp.torch_private import timeout_of

# Seconds. The long wait is NCCL's own default. After the short one, rank 0 asks where the absent are.
LONG_WAIT, SHORT_WAIT = 600.0, 30.0
_OPEN, _CLOSED = "parcomp/meeting", "closed"


def job_timeout() -> float:
    """Seconds that a rank waits for others: compile's `timeout`, or else the default process group's."""
    if (dog := watchdog.current()) is not None:
        return dog.timeout
    own = timeout_of(dist.group.WORLD) if dist.is_initialized() else None
    return LONG_WAIT if own is None else own.total_seconds()


class Meeting:
    """One `call` that all ranks make. Whatever goes wrong on any of them is an `error` on all."""

    def __init__(
        self,
        call: str,
        error: type[ParcompError],
        timeout: float | None = None,
        venue: tuple[dist.Store, int, int] | None = None,
    ) -> None:
        """`venue` is a store, this rank and the number of ranks, where there is no process group yet."""
        self._store: Any
        if venue is None and (world := dist.group.WORLD) is not None and world.size() > 1:
            venue = world.get_group_store(), world.rank(), world.size()
        self._store, self.rank, self.size = venue or (None, 0, 1)
        self._call, self._error, self._patience = call, error, timeout or job_timeout()
        self._dog = watchdog.current()
        self._name, self._steps, self._last_beat, self._all_here = "", 0, 0.0, False

    def take_roll(self, prompt: bool = False) -> None:
        """Waits for every rank, unless one cannot come.

        With `prompt`, that includes all others being in a barrier, as after `if rank == 0: save(...)`.
        """
        if self.size == 1:
            return
        self._check_job()
        with self._reaching_the_store():
            if self.rank == 0:
                # A fresh name, since the store may outlive a job that was killed in a meeting.
                self._store.set(_OPEN, f"{uuid.uuid4().hex} {self._purpose}")
            verdict = self._wait_for_all(prompt)
        if verdict != "all":
            raise self._error(verdict)
        self._all_here = True

    def agree(self, work: Callable[[], Any], decide: Callable[[Iterator[Any]], Any] = lambda _: None) -> Any:
        """Every rank does `work`. Rank 0 decides on what they return, in rank order, and all get its answer.

        Both go as JSON.
        """
        message, failure = self._attempt(work)
        if self.size == 1:
            answer, failure = (None, failure) if failure else self._attempt(decide, iter([message]))
            if failure:
                raise failure
            return answer
        self._steps += 1
        with self._reaching_the_store():
            if failure:
                self._store.compare_set(self._key("failure"), "", f"on rank {self.rank}: {failure}")
            self._store.set(self._key(self.rank), json.dumps(message))
            self._store.add(self._key("count"), 1)
            if self.rank == 0 and self._wait(lambda: self._store.add(self._key("count"), 0) == self.size):
                self._post(self._judge(decide))
            self._wait(lambda: self._store.check([self._key("verdict")]))
            verdict = json.loads(self._store.get(self._key("verdict")))
            self._store.delete_key(self._key(self.rank))
        if "failure" in verdict:
            self._all_here = not verdict.get("silent")
            raise failure or self._error(verdict["failure"])
        return verdict["answer"]

    def beat(self) -> None:
        """Tells the ranks that wait that this one is still at work."""
        if self.size > 1 and time.monotonic() - self._last_beat > min(5.0, self._patience / 4):
            self._last_beat = time.monotonic()
            self._store.add(f"{self._name}/beats", 1)

    def close(self) -> None:
        """Rank 0 leaves last, since its process may be the store's server, and takes the keys away."""
        if not self._all_here:
            return
        self._all_here = False
        with contextlib.suppress(RuntimeError):
            self._store.delete_key(f"{self._name}/0/{self.rank}")
            self._store.add(f"{self._name}/left", 1)
            for waited in self._polls() if self.rank == 0 else ():
                if self._store.add(f"{self._name}/left", 0) == self.size:
                    shared = [
                        f"{n}/{key}"
                        for n in range(self._steps + 1)
                        for key in ("count", "failure", "verdict")
                    ]
                    for key in (*shared, "left", "beats"):
                        self._store.delete_key(f"{self._name}/{key}")
                    return
                if waited > min(SHORT_WAIT, self._patience):
                    return

    @property
    def name(self) -> str:
        """Once the roll is taken, one that no other meeting has had."""
        return self._name

    @property
    def _purpose(self) -> str:
        return f"{self._call} after {self._dog.journal.steps if self._dog else Steps()}"

    def _check_job(self) -> None:
        try:
            if self._dog is not None:
                self._dog.check()
        except ParcompError as failure:
            raise self._error(f"{self._call} needs every rank, and {failure}") from None

    def _key(self, key: str | int) -> str:
        return f"{self._name}/{self._steps}/{key}"

    def _polls(self) -> Iterator[float]:
        """Seconds waited so far. A blocking read would lock the store's connection against other threads."""
        start = time.monotonic()
        while True:
            yield (waited := time.monotonic() - start)
            time.sleep(min(0.001 + waited / 8, 0.05 + self.size / 4000))

    def _absent(self) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.check([self._key(rank)])]

    def _wait_for_all(self, prompt: bool) -> str:
        store, ask_at = self._store, 1
        for waited in self._polls():
            if self._name and store.check([self._key("verdict")]):
                break
            if self._dog is not None and self._dog.has_failed:
                self._check_job()
            opened = store.compare_set(_OPEN, "", _CLOSED).decode()
            if opened != _CLOSED and self._name != f"{_OPEN}/{opened}":
                self._name = f"{_OPEN}/{opened}"
                if opened.partition(" ")[2] != self._purpose:
                    # For rank 0 to judge, since this may be the meeting of a job that was killed.
                    store.set(self._key("stranger"), f"rank {self.rank} called {self._purpose}")
                store.set(self._key(self.rank), "here")
                store.add(self._key("count"), 1)
            here = store.add(self._key("count"), 0) if self.rank == 0 else 0
            if here == self.size and store.check([self._key("stranger")]):
                ours, theirs = self._purpose, store.get(self._key("stranger")).decode()
                if f"called {self._call} after" not in theirs:
                    ours, theirs = self._call, theirs.partition(" after ")[0]
                self._end_roll(
                    f"rank 0 called {ours} while {theirs}. Every rank must make each of these calls, in one "
                    "order."
                )
            elif here == self.size:
                self._end_roll("all")
            elif waited > self._patience:
                if absent := self._absent() if self._name else [0]:
                    verdict = f"{self._missing(absent, waited)} If they are only slow, pass a longer timeout."
                    if not self._name:
                        return verdict
                    self._end_roll(verdict + (self._ask_after(absent, prompt)[0] if self.rank == 0 else ""))
                elif waited > 2 * self._patience:
                    self._end_roll(f"rank 0 stopped answering in {self._call}.")
            elif self.rank == 0 and waited > ask_at * SHORT_WAIT and (absent := self._absent()):
                places, is_hopeless = self._ask_after(absent, prompt)
                if is_hopeless and self._absent() == absent:
                    self._end_roll(self._missing(absent, waited) + places)
                elif ask_at == 1:
                    warnings.warn(f"{self._call} is waiting for {name_ranks(absent)}{places}", stacklevel=4)
                ask_at *= 2
        return store.get(self._key("verdict")).decode()

    def _missing(self, absent: list[int], waited: float) -> str:
        return (
            f"{name_ranks(absent)} did not call {self._call} within {waited:.0f} s. Every rank must call it, "
            "since each holds a part of the state."
        )

    def _ask_after(self, absent: list[int], prompt: bool) -> tuple[str, bool]:
        """Where the ranks are, and whether an absent one has exited, or waits in turn for this one."""
        if self._dog is None:
            return "", False
        places = self._dog.ask_around(f"absent/{uuid.uuid4().hex}")
        found = [places[rank] for rank in absent if rank in places]
        is_hopeless = any(x.is_gone or x.turn > self._dog.journal.latest.number for x in found)
        in_barrier = len(found) == self.size - 1 and all(x.is_in_torch for x in found)
        return f"\n{self._dog.table(places)}", is_hopeless or (prompt and in_barrier)

    def _end_roll(self, verdict: str) -> None:
        # In this order, so that no rank ever joins a meeting that is over.
        self._store.compare_set(_OPEN, self._name.removeprefix(f"{_OPEN}/"), _CLOSED)
        self._store.compare_set(self._key("verdict"), "", verdict)

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        """Gives up, and posts that as the verdict, once no rank has made progress for too long."""
        beats, since, look_at = None, 0.0, 1.0
        for waited in self._polls():
            if is_done():
                return True
            # A save that is under way may yet be finished, whatever has ended the job.
            patience = min(self._patience, SHORT_WAIT if self._dog and self._dog.has_failed else math.inf)
            if waited - since > patience / 8:
                if (now := self._store.add(f"{self._name}/beats", 0)) != beats:
                    beats, since = now, waited
                elif waited - since > patience:
                    break
            if waited > look_at and self._dog is not None:
                look_at, exited = waited + 1, self._dog.exited()
                needed = [rank for rank in exited if rank == 0 or not self._store.check([self._key(rank)])]
                if needed and not is_done():
                    failure = f"rank {needed[0]} {exited[needed[0]]} during {self._call}."
                    self._post({"failure": failure, "silent": True})
                    return False
        silent = name_ranks(self._absent() or [0])
        failure = f"{silent} made no progress in {self._call} for {patience:.0f} s"
        self._post({"failure": f"{failure}: a process has died, or its file system hangs.", "silent": True})
        return False

    def _judge(self, decide: Callable[[Iterator[Any]], Any]) -> dict[str, Any]:
        if self._store.check([self._key("failure")]):
            return {"failure": self._store.get(self._key("failure")).decode()}
        messages = (json.loads(self._store.get(self._key(rank))) for rank in range(self.size))
        answer, failure = self._attempt(decide, messages)
        return {"failure": str(failure)} if failure else {"answer": answer}

    def _post(self, verdict: dict[str, Any]) -> None:
        self._store.compare_set(self._key("verdict"), "", json.dumps(verdict))

    def _attempt(self, work: Callable[..., Any], *args: Any) -> tuple[Any, ParcompError | None]:
        try:
            return work(*args), None
        except self._error as error:
            return None, error
        except Exception as error:
            failure = self._error(f"{self._call} failed with {type(error).__name__}: {error}")
            failure.__cause__ = error
            return None, failure

    @contextlib.contextmanager
    def _reaching_the_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._all_here = False
            reason = str(error).partition(os.linesep)[0]
            raise self._error(
                f"{self._call} lost the process group's store, as when rank 0 has exited: {reason}"
            ) from error
