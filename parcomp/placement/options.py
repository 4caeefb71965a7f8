"""The best ways to place one segment's values, from the fastest to the one that keeps the least.

Each is the optimum of an integer program over the values, at some price in seconds for a byte that is kept.
"""

import enum
import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from parcomp.cost.job import Job
from parcomp.cost.network import host_bytes_per_second
from parcomp.cost.operators import launch_seconds, segment_seconds
from parcomp.ir.graph import ancestors, is_item, packet, val
from parcomp.ir.launch import plain_launch
from parcomp.ir.operators import ops
from parcomp.ir.program import Placement, Segment
from parcomp.ir.schedule import Phase
from parcomp.passes.overlap import overlap_segment
from parcomp.passes.place import Changes, Policy, by_policy, is_repeatable, keys, place_segment
from parcomp.passes.reuse import reuse_segment
from parcomp.placement.integer import GRAINS, IntegerProgram

KEEP, RECOMPUTE, OFFLOAD = Placement

# A copy is counted on to hide behind this share of a step's forward. The rest is for what the model misses.
_HIDING = 0.9
# A value under this share of a segment's largest is not worth a copy of its own.
_SMALL = 1 / 256
_MOST_OPTIONS = 12


class Offloading(enum.Enum):
    NEVER = "never"
    MAY = "may"
    MUST = "must"


class Kind(NamedTuple):
    """What makes steps interchangeable to the planner."""

    policy: Policy
    offloading: Offloading
    own_inputs: tuple[int, ...]  # positions of the inputs that nothing else keeps alive


class Option(NamedTuple):
    changes: Changes
    segment: Segment  # placed, and ready to be scheduled
    seconds: float
    kept: int  # bytes
    offloaded: int


_placed: weakref.WeakKeyDictionary[Segment, dict[object, Segment]] = weakref.WeakKeyDictionary()
_options: weakref.WeakKeyDictionary[Segment, dict[object, list[Option]]] = weakref.WeakKeyDictionary()
_MOST_REMEMBERED = 64


def placed(segment: Segment, policy: Policy, changes: Changes) -> Segment:
    """What the passes from placement on make of a segment."""
    known = _placed.setdefault(segment, {})
    if (policy, changes) not in known:
        known[policy, changes] = reuse_segment(overlap_segment(place_segment(segment, policy, changes)))
    return known[policy, changes]


def options(segment: Segment, kind: Kind, job: Job) -> list[Option]:
    """The fastest comes first, and each keeps less than the one before it."""
    plan, known = job.plan, _options.setdefault(segment, {})
    host = host_bytes_per_second(job)
    key = kind, job.cluster, host, plan.kernels, plan.reduce, plan.offload_horizon, *job.sizes.items()
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = _Search(segment, kind, job).frontier()
    return known[key]


class _Point(NamedTuple):
    """A solution, by the integer program's own account."""

    changes: Changes
    seconds: float
    kept: int


class _Search:
    def __init__(self, segment: Segment, kind: Kind, job: Job) -> None:
        self._segment, self._kind, self._job = segment, kind, job
        self._keys, self._usual = keys(segment), by_policy(segment, kind.policy)
        self._usual |= {segment.inputs[index]: KEEP for index in kind.own_inputs}
        self._read = self._read_by_backward()
        needed = ancestors(self._read)
        self._values = [node for node in self._usual if node in needed]
        self._bytes = {x: job.bytes(val(x)) for x in self._values if self._usual[x] is KEEP}
        self._largest = max(self._bytes.values(), default=1) or 1
        large = {x for x, size in self._bytes.items() if size >= self._largest * _SMALL and val(x).ndim}
        self._can_go = large if kind.offloading is not Offloading.NEVER else set()
        self._must_go = large if kind.offloading is Offloading.MUST else set()
        if kind.policy is Policy.CHEAP:  # The planner chooses for all but the inputs.
            self._must_go = self._must_go & set(segment.inputs) or self._must_go
        self._seconds = {
            x: launch_seconds(plain_launch(x), job)
            for x in self._values
            if x.op != "placeholder" and not is_item(x)
        }
        self._forward_s = segment_seconds(placed(segment, kind.policy, Changes()), Phase.FORWARD, job) or 1e-9
        self._rate = host_bytes_per_second(job)
        self._hidden = self._rate * self._forward_s * _HIDING * (job.plan.offload_horizon > 1)
        self._program = self._formulate()

    def frontier(self) -> list[Option]:
        """Between two solutions, the price at which they tie finds a third if there is a better one."""
        scale = self._forward_s / self._largest
        must = self._kind.offloading is Offloading.MUST
        points = [self._solve(scale * 1e-4), self._solve(scale * 1e3)]
        pending = [(points[0], points[1])]
        while pending and len(points) < _MOST_OPTIONS:
            pending.sort(key=lambda pair: pair[0].kept - pair[1].kept)
            fast, lean = pending.pop()
            if fast.kept - lean.kept < self._largest * _SMALL * 8:
                continue
            price = (lean.seconds - fast.seconds) / (fast.kept - lean.kept)
            found = self._solve(price)
            gain = fast.seconds - found.seconds + price * (fast.kept - found.kept)
            if lean.kept < found.kept < fast.kept and gain > self._forward_s * 1e-3:
                points.append(found)
                pending += [(fast, found), (found, lean)]
        points.append(self._solve(scale * 1e3, counts_small=True))
        candidates = dict.fromkeys([Changes()] * (not must) + [point.changes for point in points])
        first, *others = map(self._option, candidates)
        others.sort(key=lambda option: (option.seconds, option.kept))
        found_options = [first]
        for option in others:
            found_options += [option] * (option.kept < found_options[-1].kept)
        return found_options

    def _read_by_backward(self) -> set[Node]:
        def is_forward(node: Node) -> bool:
            return node in self._usual or node.op == "placeholder"

        return {x for x in ancestors(self._segment.gradients, stop=is_forward) if x in self._usual}

    def _choices(self, node: Node) -> Iterator[Placement]:
        if self._usual[node] is RECOMPUTE:
            # The loss keeps its gradients. Running it again would be the whole of the head's work.
            yield from [RECOMPUTE] * (packet(node) is not ops.linear_cross_entropy)
            return
        yield from [OFFLOAD] * (node in self._can_go)
        yield from [KEEP] * (node not in self._must_go)
        is_call = node.op != "placeholder" and is_repeatable(node)
        yield from [RECOMPUTE] * (self._kind.policy is Policy.CHEAP and is_call)

    def _formulate(self) -> IntegerProgram:
        program = IntegerProgram()
        for node in self._values:
            for choice in self._choices(node):
                program.add((node, choice))
        for node in self._values:
            program.require({(node, choice): 1 for choice in Placement}, least=node in self._read, most=1)
            for x in (x for x in node.all_input_nodes if x in self._usual):
                program.require({(x, choice): 1 for choice in Placement} | {(node, RECOMPUTE): -1}, least=0)
            # These are views of one tensor, all of which any one of them would keep.
            for one, other in itertools.pairwise(node.users) if packet(node) is ops.split_rotary else ():
                for choice in (KEEP, OFFLOAD) if one in self._bytes and other in self._bytes else ():
                    program.require({(one, choice): 1, (other, choice): -1}, least=0, most=0)
        # What a copy cannot hide stalls computation.
        grain = self._largest / GRAINS
        copied = {(x, OFFLOAD): round(size / grain) for x, size in self._bytes.items()}
        hidden = round(self._hidden / grain)
        program.add("exposed", most=sum(copied.values()))
        program.require(copied | {"exposed": -1}, most=hidden)
        if self._kind.offloading is Offloading.MAY and self._kind.policy is not Policy.CHEAP:
            # Waiting for a copy is worth it only for an input, which nothing could recompute.
            inputs = sum(n for (x, _), n in copied.items() if x.op == "placeholder")
            program.require(copied, most=max(hidden, inputs))
        return program

    def _solve(self, price: float, counts_small: bool = False) -> _Point:
        """Small values are kept unless every byte counts: a norm's statistics let its backward fuse."""
        sizes = {x: n for x, n in self._bytes.items() if counts_small or n >= self._largest * _SMALL}
        costs: dict[object, float] = {(x, RECOMPUTE): seconds for x, seconds in self._seconds.items()}
        costs |= {(x, KEEP): price * size for x, size in sizes.items()}
        costs |= {(x, RECOMPUTE): self._seconds.get(x, 0) + 1e-5 * self._forward_s for x in self._bytes}
        costs |= {(x, OFFLOAD): self._traffic_s(size) for x, size in self._bytes.items()}
        costs["exposed"] = self._stall_s(self._hidden + self._largest) / GRAINS
        chosen = self._program.minimise({name: 1e3 * cost / self._forward_s for name, cost in costs.items()})
        assert chosen is not None, "the policy's own placement meets every requirement"
        kept, away = ([x for x in self._bytes if (x, choice) in chosen] for choice in (KEEP, OFFLOAD))
        again = [x for x in self._bytes if (x, RECOMPUTE) in chosen]
        copied = sum(self._bytes[x] for x in away)
        seconds = sum(n for x, n in self._seconds.items() if (x, RECOMPUTE) in chosen)
        return _Point(
            Changes(frozenset(self._keys[x] for x in again), frozenset(self._keys[x] for x in away)),
            seconds + self._traffic_s(copied) + self._stall_s(copied),
            sum(self._bytes[x] for x in kept),
        )

    def _option(self, changes: Changes) -> Option:
        """Priced as it will run, since placement decides which calls fuse."""
        segment = placed(self._segment, self._kind.policy, changes)
        saved = sum(self._bytes.get(x, 0) for x in segment.saved)
        copied = sum(self._bytes[x] for x in segment.offloaded)
        seconds = sum(segment_seconds(segment, phase, self._job) for phase in Phase)
        seconds += self._traffic_s(copied) + self._stall_s(copied)
        return Option(changes, segment, seconds, saved - copied, copied)

    def _traffic_s(self, copied: float) -> float:
        """A copy takes memory bandwidth from computation, each way."""
        return 2 * copied / (self._job.cluster.constants.hbm_gb_per_s * 1e9)

    def _stall_s(self, copied: float) -> float:
        """Backward is longer than forward, so it stalls only where nothing is loaded ahead."""
        return max(0.0, copied - self._hidden) / self._rate * (1 if self._hidden else 2)
