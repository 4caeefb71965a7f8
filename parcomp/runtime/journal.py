"""This rank's record of its collectives that have not finished, and of what each is for.

On a GPU the host runs ahead, and blocks at some later, unrelated line. So only a record can say what a rank
waits in. Nothing here communicates, or waits for the device.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

OPENING = "opening"  # the kind of the collective with which a turn begins


def name_ranks(ranks: Sequence[int]) -> str:
    """As "rank 1" or "ranks 1-7, 9"."""
    known = set(ranks)
    firsts, lasts = ([r for r in ranks if r + step not in known] for step in (-1, 1))
    runs = [f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs[:16])}{', ...' * (len(runs) > 16)}"


class Turn(NamedTuple):
    """Something that all ranks do together, such as a call or a norm. They number these alike."""

    number: int
    name: str


class Steps(NamedTuple):
    """Of optimizers. The digests of their parameters' names are summed, since their order does not matter."""

    number: int = 0
    digest: int = 0

    def __str__(self) -> str:
        which = f" (#{self.digest % 2**32:x})" * bool(self.number)
        return f"{self.number} optimizer step{'s' * (self.number != 1)}{which}"


@dataclass
class Tally:
    """A process group, and how many collectives this rank has issued in it."""

    name: str
    ranks: list[int]
    count: int = 0


@dataclass(slots=True)
class Entry:
    kind: str
    group: Tally
    index: int  # in its group, from 1. It is 0 for messages, which a group's ranks do not count alike.
    ranks: Sequence[int]  # that take part
    turn: Turn | None
    turns_before: int
    subject: str
    began: float
    is_issued: bool = False
    event: torch.cuda.Event | None = None
    # Of an opening: the highest of the ranks' digests, and minus the lowest.
    extremes: torch.Tensor | None = None
    differs: bool = False  # whether those have come, and show that the ranks are in different turns

    @property
    def where(self) -> str:
        if self.kind == OPENING and self.turn:
            return f"at the start of {self.turn.name}"
        subject = f" of {self.subject}" if self.subject else ""
        return f"in the {self.kind}{subject}" + (f", in {self.turn.name}" if self.turn else "")


class Journal:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Tally] = weakref.WeakKeyDictionary()
        self.turn: Turn | None = None
        self.latest = Turn(0, "")
        self.subject = ""  # of the collectives that are issued now, as "the weights of layers.3"
        self.layer = ""  # that is being computed, which is the subject where there is no other
        self.steps = Steps()  # since the latest turn began
        self.error = ""  # as "raised ...": what ended the latest turn, or came in place of the next
        self._tallies: list[Tally] = []  # They outlast their groups.
        self._issued = 0
        self._pending: deque[Entry] = deque()
        self._spare: list[torch.cuda.Event] = []
        self._reading = threading.Lock()

    @property
    def progress(self) -> tuple[int, int]:
        """Changes whenever a collective is issued, or is seen to have finished."""
        return self._issued, len(self._pending)

    @property
    def is_capturing(self) -> bool:
        """No event may be read while this thread records a CUDA graph."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """Those that it has seen. Iterating over the dictionary would raise if another thread added one."""
        return [group for reference in self._groups.keyrefs() if (group := reference()) is not None]

    def counts(self) -> dict[str, int]:
        return {tally.name: tally.count for tally in self._tallies}

    def open(self, kind: str, group: dist.ProcessGroup, peers: Sequence[int] | None = None) -> Entry:
        """Before a collective, or before messages to and from `peers`. It may block the host."""
        if (tally := self._groups.get(group)) is None:
            tally = self._groups[group] = Tally(group.group_name, dist.get_process_group_ranks(group))
            self._tallies.append(tally)
        tally.count += peers is None
        index, ranks = (tally.count, tally.ranks) if peers is None else (0, peers)
        subject = self.subject or self.layer
        entry = Entry(kind, tally, index, ranks, self.turn, self.latest.number, subject, time.monotonic())
        self._issued += 1
        self._pending.append(entry)
        return entry

    def close(self, entry: Entry) -> None:
        """After it, with the same stream current."""
        try:
            if self.device.type == "cuda" and not self.is_capturing:
                event = self._spare.pop() if self._spare else torch.cuda.Event()
                event.record(torch.cuda.current_stream(self.device.index))
                entry.event = event
        finally:
            entry.is_issued = True

    def oldest(self) -> Entry | None:
        """The first collective that has not finished, or that found the ranks in different turns.

        What it depends on was issued before it, so it is the one that holds this rank up.
        """
        with self._reading:
            while self._pending:
                entry = self._pending[0]
                if not entry.is_issued or (entry.event is not None and not entry.event.query()):
                    return entry
                if entry.extremes is not None and sum(entry.extremes.tolist()):
                    entry.differs = True
                    return entry
                self._pending.popleft()
                if entry.event is not None:
                    self._spare.append(entry.event)
            return None
