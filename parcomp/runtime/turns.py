"""Keeps ranks in step. A back end pairs whatever collectives come next, and equal layers' are of one size.

So all that ranks do together is a turn, which opens with an all-reduce of a digest of its name, in a group
that serves nothing else. No collective of the turn starts until all ranks have opened the same one. On a GPU
the stream sees to that, and the host reads the outcome later, without waiting.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from parcomp.kernels.hold import hold_unless_opposite
from parcomp.runtime import waits, watchdog
from parcomp.runtime.draws import mix
from parcomp.runtime.journal import OPENING, Steps, Turn
from parcomp.runtime.watchdog import Watchdog
from parcomp.runtime.whereabouts import summary_of


@contextmanager
def turn(name: str) -> Iterator[None]:
    """Around collectives that all ranks must issue next. `name` holds all that they must agree on.

    A turn inside another is a part of that one.
    """
    if (dog := watchdog.current()) is None or dog.journal.turn is not None:
        yield
        return
    dog.check()
    journal = dog.journal
    if journal.steps.number:
        name += f" after {journal.steps}"
    journal.turn = journal.latest = Turn(journal.latest.number + 1, name)
    journal.steps, journal.layer = Steps(), ""  # A call that opened no turn has left its last layer.
    try:
        _open(dog, name)
        journal.error = ""
        yield
    except BaseException as error:
        if not dog.has_failed:
            journal.error = f"raised {summary_of(error)}, in {name}"
            dog.abandon_turn()
        raise
    finally:
        journal.turn, journal.layer = None, ""
    dog.check()


@contextmanager
def beyond_recall() -> Iterator[None]:
    """Where an exception ends the job: a message that was sent and never taken would meet a later turn."""
    try:
        yield
    except BaseException as error:
        if (dog := watchdog.current()) is not None and not dog.has_failed:
            dog.journal.error = f"raised {summary_of(error)}, in {dog.journal.latest.name}"
            dog.fail(f"rank {dog.rank} {dog.journal.error}.")
        raise


@contextmanager
def before_turn() -> Iterator[None]:
    """Around what may refuse a turn before it opens. Ranks that wait for this one are then told why."""
    dog = watchdog.current()
    if dog is not None and dog.has_failed:
        dog.check()
    before = dog and dog.journal.latest
    try:
        yield
    except Exception as error:
        if dog is not None and dog.journal.latest is before and not dog.has_failed:
            dog.journal.error = f"raised {summary_of(error)}"
        raise


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Says what the block's collectives carry, as "the weights of layers.3"."""
    if (dog := watchdog.current()) is None:
        yield
        return
    before, dog.journal.subject = dog.journal.subject, subject
    try:
        yield
    finally:
        dog.journal.subject = before


def computing(layer: str) -> None:
    if (dog := watchdog.current()) is not None:
        dog.journal.layer = layer


def count_step(names: Iterable[str]) -> None:
    """A rank that steps alone, or a micro-batch early, would mix new weights with the others' old ones.

    `names` are those of the optimizer's parameters.
    """
    if (dog := watchdog.current()) is not None:
        number, digest = dog.journal.steps
        dog.journal.steps = Steps(number + 1, digest + mix(*sorted(names)))


def _open(dog: Watchdog, name: str) -> None:
    journal, roll, digest = dog.journal, dog.roll(), mix(name)
    assert roll is not None
    if journal.is_capturing:
        return
    # The digest and its negative. A copy from the host would wait for the device.
    extremes = torch.arange(1, -2, -2, device=journal.device).mul_(digest)
    entry = journal.open(OPENING, roll)
    with waits.waiting():
        try:
            dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=roll)
            entry.extremes = extremes.to("cpu", non_blocking=True)
        except RuntimeError as error:
            raise dog.lost(entry, error) from error
        finally:
            journal.close(entry)
    hold_unless_opposite(extremes)
    dog.check()
