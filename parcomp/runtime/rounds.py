"""The order in which a pipeline's ranks run their stages' passes over the microbatches.

It is 1F1B (Narayanan et al., 2021), laid out in rounds: a rank runs at most one pass in each, and then sends
and receives at once all that the round has made. Every rank thus meets its messages in one common order.
"""

import enum
import functools
from collections import deque
from typing import NamedTuple

# Exchanges that may be under way while a rank computes. Each holds the tensors that it sends.
UNDER_WAY = 2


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


@functools.lru_cache(256)
def awaiting(place: int, pp: int, interleave: int, count: int) -> tuple[frozenset[tuple[int, ...]], ...]:
    """During the passes of each of a rank's stages: how many microbatches await backward in every one."""
    counts = [0] * interleave
    found: list[set[tuple[int, ...]]] = [set() for _ in counts]
    for backward, _, stage in _order(place, pp, interleave, count, True, True):
        counts[stage // pp] += not backward
        found[stage // pp].add(tuple(counts))
        counts[stage // pp] -= backward
    return tuple(map(frozenset, found))


@functools.lru_cache(256)
def most_messages(place: int, pp: int, interleave: int, count: int, backward: bool) -> int:
    """That a rank holds beside a pass's own: those that came early, and those it may still be sending."""
    arrived: dict[Pass, int] = {}
    sending: deque[tuple[int, bool]] = deque(maxlen=UNDER_WAY)
    most = 0
    for number, passes in enumerate(rounds(pp, interleave, count, True, backward)):
        if own := passes[place]:
            awaited = arrived.pop(own, -1)
            while sending and sending[0][0] <= awaited:
                sending.popleft()
            most = max(most, len(arrived) + sum(sends for _, sends in sending))
        near = messages(tuple(passes[x] for x in {(place + i) % pp for i in (-1, 0, 1)}), pp * interleave)
        coming = [x.following for x in near if x.following.stage % pp == place]
        arrived |= dict.fromkeys(coming, number)
        if coming or own in near:
            sending.append((number, own in near))
    return most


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
