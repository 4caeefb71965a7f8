"""Balances a pipeline's stages, and places and prices each rank's for a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import sympy

from parcomp.cost.job import InFlight, Job
from parcomp.cost.operators import segment_seconds
from parcomp.ir.program import Program, Value
from parcomp.ir.schedule import Phase
from parcomp.ir.stages import Microbatches, local_types
from parcomp.passes.place import place_activations
from parcomp.passes.stages.cut import accumulating, crossings, part, stage_of_steps, turns, units_of_stages
from parcomp.plan.resolution import settled
from parcomp.runtime.rounds import Backward, awaiting, most_messages

Sizes = Mapping[sympy.Symbol, int]


class Pieces:
    """How the calls of one trace are cut. The program is the body's, and has been differentiated."""

    def __init__(self, batches: Microbatches, program: Program) -> None:
        self.batches, self.program = batches, accumulating(program)
        self.backward = batches.backward(program)
        symbols = program.symbols
        self._batch = None if batches.batch is None else batches.batch.value.node.expr
        self._dimensions = [d.value.node.expr for d in symbols.dimensions]
        # A model spares a broadcast for one row, and the graph is right for a microbatch of one all the same.
        rows = (d.symbol for d in symbols.dimensions if d.value.node.expr == self._batch)
        self._guard: Callable[..., bool] = symbols.guard({sympy.Ne(x, 1) for x in rows})

    def count(self, sizes: Sizes, most: int) -> int:
        """As many microbatches as there can be, which differ by at most a row."""
        if self._batch is None:
            return 1
        rows = sizes[self._batch]

        @functools.cache
        def holds(n: int) -> bool:
            known = {symbol: sympy.Integer(size) for symbol, size in (dict(sizes) | {self._batch: n}).items()}
            return self._guard(*(int(x.xreplace(known)) for x in self._dimensions))

        return next(
            (n for n in range(min(most, rows), 1, -1) if holds(rows // n) and holds(-(-rows // n))), 1
        )

    def of_microbatch(self, job: Job) -> Job:
        """The job of a call's largest one."""
        if self._batch is None:
            return job
        rows = -(-job.sizes[self._batch] // self.count(job.sizes, settled(job.plan.microbatches)))
        return replace(job, sizes=dict(job.sizes) | {self._batch: rows})

    def at(self, place: int, job: Job) -> Job:
        """The same, with what one place in the pipeline holds beside that microbatch."""
        plan, types = job.plan, local_types(self.program)
        count, pp = self.count(job.sizes, settled(plan.microbatches)), settled(plan.pp)
        # A result is there twice: as parts and joined, and then beside its gradient.
        whole = sum(job.bytes(types.get(x, x.val)) for x in (*self.program.inputs, *self.program.outputs * 2))
        job = self.of_microbatch(job)
        waiting = most_messages(place, pp, plan.interleave, count, self.backward is Backward.INSIDE)
        whole += waiting * max(sum(job.bytes(types[x]) for x in values) for values in self._onward)
        stages = tuple(x // pp for x in stage_of_steps(self.program) if x % pp == place)
        if self.backward is Backward.INSIDE:
            mixes = awaiting(place, pp, plan.interleave, count)
            held = InFlight(place, stages, mixes, plan.live_calls, 1, whole)
        else:
            mixes = (frozenset({(count * plan.live_calls,) * plan.interleave}),) * plan.interleave
            held = InFlight(place, stages, mixes, 1, plan.live_calls, whole)
        return replace(job, in_flight=held)

    @functools.cached_property
    def _onward(self) -> list[tuple[Value, ...]]:
        return crossings(self.program)[0]

    def own(self, place: int) -> Program:
        """All the stages of one place as one program, for which memory is planned."""
        storage = self.program.storage
        held = replace(self.program, storage=storage.held_by(place))
        return part(held, range(place, len(storage.stages), storage.pp))

    def balanced(self, job: Job) -> tuple[tuple[int, ...], ...]:
        """The units of each stage, such that the slowest stage is as fast as can be."""
        plan, job = job.plan, self.of_microbatch(job)
        # A number of layers to recompute counts in each stage, and so favours none.
        program = place_activations(
            self.program, plan.recompute if isinstance(plan.recompute, str) else "none"
        )
        seconds = [0.0] * len(program.storage.units)
        for step, turn in zip(program.steps, turns(program), strict=True):
            seconds[turn] += sum(segment_seconds(step.segment, phase, job) for phase in Phase)
        return units_of_stages(program, _firsts(seconds, settled(plan.pp) * plan.interleave))


def staged(batches: Microbatches, program: Program, job: Job) -> Pieces:
    """With stages that are balanced for this job."""
    storage = replace(program.storage, stages=Pieces(batches, program).balanced(job), pp=settled(job.plan.pp))
    return Pieces(batches, replace(program, storage=storage))


def _firsts(seconds: Sequence[float], stages: int) -> list[int]:
    """Where each run starts. Of the cuts whose longest run is the shortest, the most even one."""
    # Whole numbers, so that equal layers tie exactly, and every rank breaks the tie alike.
    ends = np.cumsum([0, *(round(1e4 * x / (max(seconds) or 1)) for x in seconds)]).astype(float)
    runs = np.where(np.tri(len(ends), dtype=bool), np.inf, ends[None] - ends[:, None])  # from row to column
    longest = runs[0]
    for _ in range(stages - 1):
        longest = np.maximum(longest[:, None], runs).min(0)
    squares = np.where(runs <= longest[-1], runs**2, np.inf)
    least, choices = squares[0], []
    for _ in range(stages - 1):
        totals = least[:, None] + squares
        least = totals.min(0)
        choices.append(totals.argmin(0))
    firsts = [len(seconds)]
    for chosen in reversed(choices):
        firsts.append(int(chosen[firsts[-1]]))
    return [0, *firsts[:0:-1]]
