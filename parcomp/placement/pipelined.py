"""Places every stage of a pipeline, and prices the call that they make together."""

import functools
from dataclasses import dataclass, replace

from parcomp.cost import network, relay
from parcomp.cost.estimate import Estimate, Message, Timeline
from parcomp.cost.job import Job
from parcomp.cost.memory import track
from parcomp.cost.tasks import Prices
from parcomp.ir.program import Program
from parcomp.ir.stages import local_types
from parcomp.passes.schedule import unchecked_schedule
from parcomp.passes.stages.cut import crossings, part, stage_of_steps
from parcomp.placement.mix import Placed, place
from parcomp.placement.stages import Pieces
from parcomp.plan.resolution import settled


@dataclass(frozen=True, eq=False)
class Pipelined:
    pieces: Pieces
    job: Job  # of the whole call
    places: tuple[Placed, ...]

    @property
    def fullest(self) -> int:
        """The place that is furthest over its budgets, or else has the highest peak."""
        keys = [(max(*x.excess, 0), x.memory.peak) for x in self.places]
        return keys.index(max(keys))

    def estimate(self, place: int) -> Estimate:
        schedule, job = self.places[place].schedule, self.pieces.at(place, self.job)
        return Estimate(schedule, job, self.timeline(place), track(schedule, job))

    def timeline(self, place: int) -> Timeline:
        """The step is the job's. What it is made of, and the tasks of one microbatch, are that place's."""
        plan, job, count = self.job.plan, self._microbatch, self._count
        own = range(place, len(self._times), len(self.places))
        lines = [self._times[stage].timeline for stage in own]
        # Alike stages share their times, so those do not name this place's tasks.
        shown = relay.later_microbatch(self.places[place].schedule, job)
        ends = [relay.settling(x.program, job) for x in self.places]
        settling_s = [max((x.stop for x in end.values()), default=0.0) for end in ends]
        call_s = self._played.seconds + max(settling_s)
        optimizer_s = max(Prices(x.program, job).optimizer_seconds(0.0) for x in self.places)
        waiting = sum(count * x.exposed_comm_s / plan.accumulate for x in lines)
        waiting += sum(self._times[stage].gathering_s for stage in own) + settling_s[place]
        compute_s, issuing_s, slowdown_s = (
            count * sum(getattr(x, name) for x in lines) for name in ("compute_s", "issuing_s", "slowdown_s")
        )
        sent = (
            Message(bool(backward), count, transfer)
            for stage in own
            for backward, sizes in enumerate(self._sizes)
            if 0 <= stage - backward < len(sizes) and (size := sizes[stage - backward])
            if (transfer := network.send(size, job).transfer)
        )
        return Timeline(
            intervals=shown.intervals,
            call_s=call_s,
            compute_s=compute_s,
            optimizer_s=optimizer_s,
            step_s=plan.accumulate * call_s + optimizer_s,
            exposed_comm_s=plan.accumulate * waiting,
            model_flops=count * sum(x.timeline.model_flops for x in self._times) / len(self.places),
            issuing_s=issuing_s,
            slowdown_s=slowdown_s,
            bubble_s=max(0.0, call_s - compute_s - issuing_s - slowdown_s - waiting),
            microbatches=count,
            passes=self._played.passes,
            messages=tuple(sent),
            settling={
                task: replace(x, start=self._played.seconds + x.start, stop=self._played.seconds + x.stop)
                for task, x in ends[place].items()
            },
        )

    @functools.cached_property
    def _microbatch(self) -> Job:
        return self.pieces.of_microbatch(self.job)

    @functools.cached_property
    def _count(self) -> int:
        return self.pieces.count(self.job.sizes, settled(self.job.plan.microbatches))

    @functools.cached_property
    def _sizes(self) -> list[list[int]]:
        types = local_types(self.pieces.program)
        return [
            [sum(self._microbatch.bytes(types[x]) for x in values) for values in edges]
            for edges in crossings(self.pieces.program)
        ]

    @functools.cached_property
    def _times(self) -> list[relay.StageTimes]:
        program, pp = self.pieces.program, len(self.places)
        placed = [iter(x.program.steps) for x in self.places]
        whole = replace(program, steps=tuple(next(placed[stage % pp]) for stage in stage_of_steps(program)))
        known: dict[object, relay.StageTimes] = {}
        found = []
        for stage in range(len(program.storage.stages)):
            own = part(replace(whole, storage=self.places[stage % pp].program.storage), [stage])
            if (key := _likeness(own)) not in known:
                known[key] = relay.stage_times(unchecked_schedule(own, self.job.plan), self._microbatch)
            found.append(known[key])
        return found

    @functools.cached_property
    def _played(self) -> relay.Played:
        return relay.play(self._times, self._sizes, self._count, self.pieces.backward, self.job)


def price_pipeline(pieces: Pieces, job: Job, budgets: tuple[float, float]) -> Pipelined:
    places = range(settled(job.plan.pp))
    return Pipelined(pieces, job, tuple(place(pieces.own(x), pieces.at(x, job), budgets) for x in places))


def _likeness(stage: Program) -> object:
    units = (stage.storage.units[unit] for unit in stage.units or ())
    return tuple(x.segment for x in stage.steps), tuple((x.trained.size, x.frozen.size) for x in units)
