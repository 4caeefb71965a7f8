"""The order in which a pipeline's ranks run their stages' passes over the microbatches.

It is 1F1B (Narayanan et al., 2021), laid out in rounds: a rank runs at most one pass in each, and then sends
and receives at once all that the round has made. Every rank thus meets its messages in one common order.
"""

import enum
import functools
from collections import deque
from typing import NamedTuple


class Backward(enum.Enum):
    """When the microbatches' backward runs."""

    NONE = "never"
    INSIDE = "inside the call"
    AFTERWARDS = "in backward()"


class Pass(NamedTuple):
    backward: bool
    microbatch: int
    stage: int

    @property
    def following(self) -> "Pass":
        """The pass that takes this one's results. Past either end there is no such stage."""
        return self._replace(stage=self.stage + (-1 if self.backward else 1))


Round = tuple[Pass | None, ...]  # for each place in the pipeline


@functools.lru_cache(32)
def rounds(pp: int, interleave: int, count: int, forward: bool, backward: bool) -> tuple[Round, ...]:
    """Of `count` microbatches, with one pass of each or both."""
    queues = [deque(_order(place, pp, interleave, count, forward, backward)) for place in range(pp)]
    stages, found = pp * interleave, []
    ready = {Pass(not forward, i, 0 if forward else stages - 1) for i in range(count)}
    while any(queues):
        passes = tuple(queue.popleft() if queue and queue[0] in ready else None for queue in queues)
        assert any(passes), "the order lets no rank go on"
        for done in filter(None, passes):
            ready.add(done.following if done.following.stage < stages else done._replace(backward=True))
        found.append(passes)
    return tuple(found)


def messages(passes: Round, stages: int) -> list[Pass]:
    """The passes of a round whose results go to another rank."""
    return [x for x in passes if x and 0 <= x.following.stage < stages]


def most_in_flight(place: int, pp: int, interleave: int, count: int) -> int:
    """How many forward passes of a rank await their backward at once, where a call runs both."""
    return min(_warm_up(place, pp, interleave) + 1, count * interleave)


def _warm_up(place: int, pp: int, interleave: int) -> int:
    later = pp - 1 - place
    return later if interleave == 1 else 2 * later + (interleave - 1) * pp


def _order(place: int, pp: int, interleave: int, count: int, forward: bool, backward: bool) -> list[Pass]:
    """Microbatches go through a rank's stages `pp` at a time. A last, short group leaves gaps."""

    def passes(is_backward: bool) -> list[Pass]:
        own = range(place, pp * interleave, pp)[:: -1 if is_backward else 1]
        return [
            Pass(is_backward, first + i, x) for first in range(0, count, pp) for x in own for i in range(pp)
        ]

    ahead, order = _warm_up(place, pp, interleave), passes(not forward)
    if forward and backward:
        later = passes(True)
        steady = [x for pair in zip(order[ahead:], later, strict=False) for x in pair]
        order = [*order[:ahead], *steady, *later[len(steady) // 2 :]]
    return [x for x in order if x.microbatch < count]
