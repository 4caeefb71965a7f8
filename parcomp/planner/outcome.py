"""One candidate of the planner's, placed and priced. It reads alike with and without a pipeline."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from parcomp.cost.estimate import Estimate, Timeline
from parcomp.cost.job import Job
from parcomp.cost.memory import track
from parcomp.cost.simulate import simulate
from parcomp.placement.mix import Placed
from parcomp.placement.pipelined import Pipelined
from parcomp.plan import Cluster, Plan
from parcomp.plan.resolution import call_ranks
from parcomp.runtime.storage import Storage
from parcomp.trace.signature import Call


@dataclass(frozen=True, eq=False)
class Outcome:
    """A resolved plan, and what the cost model says of it."""

    job: Job
    placed: Placed
    call: Call  # at the sizes that were priced; only its shapes mean anything
    simulated: Timeline | None  # where placement needed it
    pipelined: Pipelined | None = None  # `job` and `placed` are then those of one place in it

    @property
    def place(self) -> int:
        return self.job.in_flight.place if self.job.in_flight else 0

    def at(self, place: int) -> "Outcome":
        """As another place in the pipeline has it, if there is one."""
        if (pipelined := self.pipelined) is None:
            return self
        return replace(self, job=pipelined.pieces.at(place, pipelined.job), placed=pipelined.places[place])

    def on(self, cluster: Cluster) -> "Outcome":
        """With the same placement, priced on other hardware."""
        pipelined = self.pipelined and replace(
            self.pipelined, job=replace(self.pipelined.job, cluster=cluster)
        )
        return replace(self, job=replace(self.job, cluster=cluster), simulated=None, pipelined=pipelined)

    @property
    def plan(self) -> Plan:
        return self.job.plan

    @property
    def fits(self) -> bool:
        return self.placed.fits

    @cached_property
    def timeline(self) -> Timeline:
        if self.pipelined:
            return self.pipelined.timeline(self.place)
        return self.simulated or simulate(self.placed.schedule, self.job)

    @property
    def storage(self) -> Storage:
        """Of the whole model."""
        return (self.pipelined.pieces if self.pipelined else self.placed).program.storage

    @property
    def estimate(self) -> Estimate:
        schedule = self.placed.schedule
        return Estimate(schedule, self.job, self.timeline, track(schedule, self.job))

    @property
    def tokens(self) -> int:
        return tokens_in(self.call)

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens * self.plan.accumulate / call_ranks(self.plan) / self.timeline.step_s


def tokens_in(call: Call) -> int:
    """Where the main input is neither ids nor a sequence of vectors, each row is one."""
    if call.main is None:
        return 1
    main = call.tensors[call.main]
    return math.prod(main.shape[: 2 if main.ndim == 3 or not main.is_floating_point() else 1])
