"""Says in words where a rank is, and where all of them are."""

import socket
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from parcomp.runtime.journal import Entry, Journal, name_ranks

_LIBRARIES = (
    *{sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")},
    str(Path(__file__).parents[1]),
)
# Modules through which a rank comes to ask where it is.
_ASKING = {"whereabouts", "watchdog", "bulletin", "turns", "meeting", "threading", "contextlib"}
_MOST_PLACES = 12
_LONGEST_ERROR = 400


class Place(NamedTuple):
    text: str
    host: str = ""
    turn: int = 0  # that it waits in, if it does
    is_in_torch: bool = False  # whether its host is in a call of torch.distributed, such as a barrier
    is_gone: bool = False


def summary_of(error: BaseException) -> str:
    text = " ".join(str(error).split())
    shortened = text[:_LONGEST_ERROR] + "..." * (len(text) > _LONGEST_ERROR)
    return f"{type(error).__name__}: {shortened}".removesuffix(": ").removesuffix(".")


def place_of(journal: Journal, waiting: Entry | None) -> Place:
    host, after = socket.gethostname(), f", after it {journal.error}" if journal.error else ""
    if waiting is not None:
        return Place(waiting.where + after, host, waiting.turns_before)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)]
    stack = [x for x in stack if Path(x[0]).stem not in _ASKING]
    own = [x for x in stack if not x[0].startswith(_LIBRARIES)][:1]
    lines = ", called from ".join("{}:{} in {}".format(*x) for x in dict.fromkeys([*stack[:1], *own]))
    during = after or f", {'in' if journal.turn else 'after'} {journal.latest.name}"
    is_in_torch = any(file == dist.distributed_c10d.__file__ for file, _, _ in stack)
    return Place(f"in no collective of parcomp's, at {lines}{during}", host, is_in_torch=is_in_torch)


def table(places: Mapping[int, Place], size: int, own: int) -> str:
    """A line for each place. The fewest ranks come first, since those hold up the others."""
    ranks_at: dict[str, list[int]] = defaultdict(list)
    for rank in range(size):
        ranks_at[places[rank].text if rank in places else "no answer: dead, frozen or cut off"].append(rank)
    order = sorted(
        ranks_at.items(), key=lambda x: (x[1][0] in places and places[x[1][0]].turn > 0, len(x[1]))
    )
    shown = [x for position, x in enumerate(order) if position < _MOST_PLACES or own in x[1]]
    lines = []
    for text, ranks in shown:
        hosts = {places[rank].host for rank in ranks if rank in places} - {""}
        lines.append(f"  {name_ranks(ranks)}{f' on {hosts.pop()}' if len(hosts) == 1 else ''}: {text}")
    if len(shown) < len(order):
        lines.append(f"  and {size - sum(len(ranks) for _, ranks in shown)} more, in other places")
    return "\n".join(lines)
