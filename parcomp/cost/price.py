"""Both sides of the cost model at once."""

from parcomp.cost.estimate import Estimate
from parcomp.cost.job import Job
from parcomp.cost.memory import track
from parcomp.cost.simulate import simulate
from parcomp.ir.schedule import Schedule


def price(schedule: Schedule, job: Job) -> Estimate:
    return Estimate(schedule, job, simulate(schedule, job), track(schedule, job))
