"""A rank's memory in a training step: at each task, and at its peak."""

import math
from collections import Counter
from collections.abc import Sequence

from parcomp.cost.estimate import Memory
from parcomp.cost.job import Job
from parcomp.cost.replay import ReplayedWalk
from parcomp.cost.walk import CATEGORIES, Walk, resident
from parcomp.cost.walk_stages import StageWalk
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Schedule, Task
from parcomp.runtime.pinned import BLOCK, blocks_for

__all__ = ["follow", "resident", "track"]


def track(schedule: Schedule, job: Job) -> Memory:
    return follow(schedule.program, schedule.tasks, job, schedule.replayed)


def follow(
    program: Program, tasks: Sequence[Task], job: Job, replayed: frozenset[int] = frozenset()
) -> Memory:
    """A step's fullest call: after others have left their gradients, and while others await backward."""
    kind = StageWalk if job.in_flight else Walk
    walk = ReplayedWalk(program, job, replayed) if replayed else kind(program, job)
    during = {task: walk.run(task) for task in tasks}
    if isinstance(walk, ReplayedWalk):
        during = {task: {x: n + walk.fixed[x] for x, n in found.items()} for task, found in during.items()}
    if isinstance(walk, StageWalk):
        for task, found in during.items():
            found["activations"] += walk.of_others(task)
    elif waiting := job.plan.live_calls - 1:
        for found in during.values():
            found.update({name: found[name] + waiting * size for name, size in walk.pending.items()})
    device, host = resident(program.storage, job.plan)
    at_peak, peak_at = {name: device[name] for name in CATEGORIES}, "the optimizer's step"
    highest = max(during, key=lambda task: sum(during[task].values()), default=None)
    if highest is not None and sum(during[highest].values()) >= device.total():
        at_peak, peak_at = during[highest], _describe(program, highest)
    host += Counter(activations=blocks_for(walk.offloaded) * BLOCK * math.ceil(job.awaiting))
    return Memory(during, at_peak, peak_at, dict(host))


def _describe(program: Program, task: Task) -> str:
    if task.action in (Action.GATHER, Action.RELEASE, Action.CLAIM, Action.REDUCE):
        name = program.storage.units[task.subject].name
    else:
        step = program.steps[task.subject]
        name = f"the {step.segment.name}" if step.layer is None else program.storage.units[step.layer].name
    return f"{task.phase.value} of {name}"
