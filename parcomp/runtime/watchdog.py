"""Ends a job whose ranks cannot go on, on all of them, and says why.

A thread reads the journal. While collectives finish, that is all. When they do not, it also reads what other
ranks have posted: that one has raised or exited, that the job has failed, or a question of where each is.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.runtime.bulletin import Bulletin, Note
from parcomp.runtime.journal import Entry, Journal, name_ranks
from parcomp.runtime.whereabouts import Place, place_of, summary_of, table
from parcomp.torch_private import has_backend_failed

# Seconds: until a wait is reported, for ranks to say where they are, and for a traceback before the exit.
WARN_AFTER, ANSWER_WITHIN, EXIT_AFTER = 30.0, 4.0, 2.0
_NEWS, _FAILURE = "news", "failure"
_APART = (
    "the ranks are out of step. All of them must make each call, backward, optimizer step, norm, num_items "
    "and parcomp.full, in one order: where one rank skips a batch, all must."
)
_REMEDY = "The ranks cannot go on. End the job, and resume from the last checkpoint."

_watchdogs: "weakref.WeakKeyDictionary[dist.ProcessGroup, Watchdog]" = weakref.WeakKeyDictionary()


def current() -> "Watchdog | None":
    """That of the default process group, once parcomp has joined one of several ranks."""
    world = dist.group.WORLD
    return None if world is None else _watchdogs.get(world)


class Watchdog:
    """It holds no process group, so destroying those still closes their connections at once."""

    def __init__(self, device: torch.device, roll: dist.ProcessGroup, timeout: float) -> None:
        """`roll` is all ranks, for nothing but the start of each turn."""
        assert dist.group.WORLD is not None
        self.journal, self.timeout = Journal(device), timeout
        self.roll, self._world = weakref.ref(roll), weakref.ref(dist.group.WORLD)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._models = 0
        self.has_failed = False
        self._report, self._failed_at, self._store_lasts = "", 0.0, False
        self._bulletin: Bulletin | None = None
        self._tick = 0.25 + self.size / 1000  # An idle job looks for news at most 1,000 times a second.
        self._answered: set[str] = set()
        self._warned_of: Entry | None = None
        self._failing, self._answering = threading.Lock(), threading.Lock()
        self._stopped, self._pid = threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._run, name="parcomp-watchdog", daemon=True)
        _watchdogs[dist.group.WORLD] = self

    def start(self, store: dist.Store, job: str) -> None:
        self._bulletin, self._store_lasts = Bulletin(store, job), _outlives_ranks(store)
        self._thread.start()
        atexit.register(self._at_exit)

    def count_model(self) -> int:
        """A number for a model that all ranks are compiling."""
        self._models += 1
        return self._models

    def check(self) -> None:
        """Raises if the job has failed. It reads only what the device has finished."""
        oldest = None if self.has_failed or self.journal.is_capturing else self.journal.oldest()
        if self.has_failed or (oldest is not None and oldest.differs):
            raise ParcompError(self.fail(_APART))

    def fail(self, cause: str) -> str:
        """Ends the job on all ranks, and returns the report. The first cause that any rank gave stands."""
        with self._failing:
            if not self._report:
                self.has_failed = True
                if not _cause_in(self._news()):
                    self._post(ask=_FAILURE, cause=cause)
                places = self._places(_FAILURE)
                self._failed_at = time.monotonic()
                self._report = f"{_cause_in(self._news()) or cause}\n{self.table(places)}\n{_REMEDY}"
                if self.journal.device.type == "cuda":  # The host may be blocked where nothing can raise.
                    self._print(self._report)
                else:
                    for group in self.journal.groups:
                        _disconnect(group)
            return self._report

    def lost(self, entry: Entry, error: RuntimeError) -> ParcompError:
        """For a back end's error, which names neither a rank nor what the collective was for."""
        with contextlib.suppress(RuntimeError):
            # A host that has run ahead of its GPU hears of it in a later collective.
            if (oldest := self.journal.oldest()) and oldest.ranks == entry.ranks:
                entry = oldest
        cause = f"rank {self.rank} was waiting {self._describe(entry)}, and got {summary_of(error)}."
        return ParcompError(self.fail(cause))

    def abandon_turn(self) -> None:
        """This rank has raised. Another that waits for a collective which this one left out ends the job.

        So where all ranks raise at one place, as they do on running out of memory together, it goes on.
        """
        self._post(left=self.journal.latest.number, counts=self.journal.counts(), text=self.journal.error)

    def ask_around(self, topic: str) -> dict[int, Place]:
        """Where the ranks are. Those that are missing did not answer."""
        topic = f"{topic}/{self.rank}"
        self._post(ask=topic)
        places = self._places(topic)
        if self._bulletin is not None:  # A healthy job may ask often, and each rank's answer is a key.
            self._bulletin.clear(topic)
        return places

    def exited(self) -> dict[int, str]:
        """What each such rank did last. One that has only destroyed its group may yet finish a save."""
        return {note["rank"]: note["text"] for note in self._news() if note.get("has_exited")}

    def table(self, places: dict[int, Place]) -> str:
        if self._bulletin is None or self._bulletin.is_silent:
            lost = "  The process group's store does not answer, as when rank 0 or its node has died."
            return f"  rank {self.rank}: {places[self.rank].text}\n{lost}"
        return table(places, self.size, self.rank)

    def _run(self) -> None:
        if self.journal.device.type == "cuda":
            torch.cuda.set_device(self.journal.device)
        before = None
        while not self._stopped.wait(self._tick):
            if self._world() is None or self._world() is not dist.group.WORLD:
                return self._leave()
            waiting = self._waiting()
            if self._report:
                if waiting and time.monotonic() - self._failed_at > EXIT_AFTER:
                    self._exit_if_on_gpu()
            elif waiting and waiting.differs:
                self.fail(_APART)
            elif self.journal.progress == before and (cause := self._look_into(waiting)):
                self.fail(cause)
            before = self.journal.progress

    def _waiting(self) -> Entry | None:
        try:
            return self.journal.oldest()
        except RuntimeError as error:  # After a kernel's assertion, as for a token that is out of range.
            self.journal.error = self.journal.error or f"met {summary_of(error)}"
            if not self.has_failed:
                self.fail(f"the GPU of rank {self.rank} has failed with {summary_of(error)}.")
            return None

    def _look_into(self, waiting: Entry | None) -> str | None:
        """Why this rank, which has not moved for a tick, never will."""
        news = self._news()
        if (cause := _cause_in(news)) is not None:
            return cause
        self._answer_questions(news)
        if waiting is None:
            return None
        what, waited = self._describe(waiting), time.monotonic() - waiting.began
        for note in news:
            if "left" in note and _leaves_waiting(note, waiting):
                return f"rank {note['rank']} {note['text']}. It left rank {self.rank} waiting {what}."
        if any(has_backend_failed(group, self.journal.device) for group in self.journal.groups):
            return f"NCCL reports an error on rank {self.rank}, which was waiting {what}."
        if waited > self.timeout:
            return (
                f"rank {self.rank} waited for {self.timeout:g} s {what}. If a rank was only slow, pass "
                "compile a longer timeout."
            )
        if waited > WARN_AFTER and waiting is not self._warned_of and self._bulletin:
            self._warned_of, topic = waiting, f"waiting/{waiting.turns_before}"
            if self._bulletin.is_first(topic) or self._bulletin.is_silent:
                places = self.table(self.ask_around(topic))
                self._print(f"has waited for {waited:.0f} s of {self.timeout:g} {what}.\n{places}")
        return None

    def _describe(self, entry: Entry) -> str:
        others = name_ranks([rank for rank in entry.ranks if rank != self.rank])
        return f"for {others} {entry.where}"

    def _places(self, topic: str) -> dict[int, Place]:
        places, start = {self.rank: self._place()}, time.monotonic()
        while self._bulletin is not None and not self._bulletin.is_silent:
            self._answer_questions(news := self._news())
            gone = {x["rank"]: Place(x["text"], is_gone=True) for x in news if x.get("is_gone")}
            places = gone | {x["rank"]: Place(*x["place"]) for x in self._bulletin.read(topic)} | places
            if len(places) == self.size or time.monotonic() - start > ANSWER_WITHIN + 3 * self._tick:
                break
            time.sleep(self._tick / 2)
        return places

    def _answer_questions(self, news: list[Note]) -> None:
        with self._answering:
            for topic in {note["ask"] for note in news if "ask" in note} - self._answered:
                assert self._bulletin is not None
                self._answered.add(topic)
                self._bulletin.post(topic, rank=self.rank, place=self._place())

    def _place(self) -> Place:
        waiting = None
        with contextlib.suppress(RuntimeError):
            waiting = self.journal.oldest()
        return place_of(self.journal, waiting)

    def _news(self) -> list[Note]:
        return self._bulletin.read(_NEWS) if self._bulletin else []

    def _post(self, **note: object) -> None:
        if self._bulletin is not None:
            self._bulletin.post(_NEWS, rank=self.rank, **note)

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The log's disk may be full, or its pipe closed.
            print(f"parcomp, rank {self.rank}: {text}\n", end="", file=sys.stderr, flush=True)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if (error := getattr(sys, "last_value", None)) is not None and not self.journal.error:
            self.journal.error = f"raised {summary_of(error)}"
        self._say_goodbye()
        # The last turns may yet turn out to differ, and CUDA's teardown would wait for a collective for ever.
        start = time.monotonic()
        while self._thread.is_alive() and self._waiting() and self.journal.device.type == "cuda":
            if error is not None and time.monotonic() - start > EXIT_AFTER:
                self._exit_if_on_gpu()
            time.sleep(0.01)
        self._stopped.set()
        self._thread.join(4 * ANSWER_WITHIN)
        if self._bulletin is not None:
            self._bulletin.close()

    def _leave(self) -> None:
        """The program has destroyed the process group."""
        self._say_goodbye(has_exited=False)
        assert self._bulletin is not None
        self._bulletin.close()
        # Last, since Python aborts if it ends while a thread is inside a call of the store.
        atexit.unregister(self._at_exit)

    def _say_goodbye(self, has_exited: bool = True) -> None:
        # A store in rank 0's process may be gone at the end of a healthy job, which torch reports at length.
        if self._store_lasts or self.journal.error:
            journal, did = self.journal, "exited" if has_exited else "destroyed the process group"
            text = f"{journal.error}, and {did}" if journal.error else f"has {did}"
            self._post(
                left=journal.latest.number,
                counts=journal.counts(),
                text=text,
                is_gone=True,
                has_exited=has_exited,
            )

    def _exit_if_on_gpu(self) -> None:
        """Aborting the collectives would let the program go on with whatever was in their buffers."""
        if self.journal.device.type == "cuda":
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(1)


def _cause_in(news: list[Note]) -> str | None:
    return next((note["cause"] for note in news if "cause" in note), None)


def _leaves_waiting(note: Note, entry: Entry) -> bool:
    """Whether a rank that has left a turn, or the job, will never take part in a collective."""
    if note["rank"] not in entry.ranks:
        return False
    is_left_out = entry.index > note["counts"].get(entry.group.name, 0)
    if note.get("is_gone"):
        return is_left_out or entry.turns_before > note["left"]
    return is_left_out and entry.turn is not None and entry.turn.number == note["left"]


def _outlives_ranks(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return not isinstance(store, dist.TCPStore) or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _disconnect(group: dist.ProcessGroup) -> None:
    """Frees a thread that waits in one of gloo's collectives.

    gloo has no call for that, but closes a group's connections once any wait in it has timed out.
    """
    with contextlib.suppress(RuntimeError, ValueError):
        if "gloo" in dist.get_backend_config(group):
            for peer in (rank for rank in range(group.size()) if rank != group.rank()):
                with contextlib.suppress(RuntimeError):  # Where that peer has closed its own, try the next.
                    group.recv([torch.empty(1)], peer, 2**30).wait(timedelta(milliseconds=1))
