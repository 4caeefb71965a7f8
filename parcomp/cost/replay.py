"""What changes in the time and the memory of a call whose layers run as CUDA graphs."""

from collections import Counter
from collections.abc import Iterable

from parcomp.cost.job import Job
from parcomp.cost.tasks import Priced, Prices
from parcomp.cost.walk import Block, Walk
from parcomp.cost.work import ATEN_CALL
from parcomp.ir.program import Program
from parcomp.ir.schedule import Action, Schedule, Task
from parcomp.kernels.cublas import WORKSPACE
from parcomp.plan import Plan
from parcomp.runtime.buffers import MASTER_DTYPE

# The host's time, in launches, to check a step's arguments and start its graph.
_REPLAY = 1.0
# cuBLAS takes a workspace on the capturing stream for each pass, since they run in different threads.
_WORKSPACES = 2 * WORKSPACE


def _lends(plan: Plan) -> bool:
    """Whether a gradient becomes `.grad` where the graphs wrote it."""
    return plan.shard == 1 and plan.reduce == "fp32"


class ReplayedPrices(Prices):
    def __init__(self, schedule: Schedule, job: Job) -> None:
        super().__init__(schedule.program, job)
        self._steps = schedule.replayed
        self._units = {unit for index in self._steps for unit in schedule.program.steps[index].units}
        # The second call of a step moves the first one's gradient out of the graphs' way.
        self._is_copied_out = _lends(job.plan) and job.plan.accumulate > 1

    def of(self, task: Task) -> Priced:
        priced = super().of(task)
        if task.action is Action.COMPUTE and task.subject in self._steps:
            return priced._replace(host_s=_REPLAY * self._launch_s)
        if task.action is Action.REDUCE and task.subject in self._units and self._is_copied_out:
            size = self._program.storage.units[task.subject].trained.size * MASTER_DTYPE.itemsize
            copy = self._kernel(2 * size / self._job.plan.accumulate)
            return priced._replace(
                stages=(*priced.stages, copy), host_s=priced.host_s + ATEN_CALL * self._launch_s
            )
        return priced


class ReplayedWalk(Walk):
    """What the graphs hold is there in every task. It is moved to `fixed`, and then counts as nothing."""

    def __init__(self, program: Program, job: Job, steps: frozenset[int]) -> None:
        super().__init__(program, job)
        self._steps, self._units = steps, {unit for index in steps for unit in program.steps[index].units}
        self._copied: set[Block] = set()
        self.fixed = Counter(temporaries=_WORKSPACES)

    def _fix(self, blocks: Iterable[Block | None], category: str) -> None:
        for block in filter(None, blocks):
            self._live[block.category] -= block.size
            self.fixed[category] += block.size
            block.size = 0

    def _gather(self, task: Task) -> None:
        super()._gather(task)
        if task.subject in self._units:
            self._fix([self._weights.get(task.subject)], "buffers")

    def _claim(self, task: Task) -> None:
        super()._claim(task)
        if task.subject in self._units:
            self._fix([self._gradients.get(task.subject)], "buffers")

    def _reduce(self, task: Task) -> None:
        if task.subject not in self._units or not _lends(self._plan):
            super()._reduce(task)

    def _enter(self, task: Task) -> None:
        """What comes from outside the graphs is copied in, once."""
        super()._enter(task)
        for node, block in self._locals.items() if task.subject in self._steps else ():
            self.fixed["activations"] += block.size * (block not in self._copied)
            self._copied.add(block)
            self._free(block)
            self._locals[node] = self._new(0)

    def _leave_forward(self, index: int) -> None:
        super()._leave_forward(index)
        if index in self._steps:
            segment = self._program.steps[index].segment
            self._fix(map(self._locals.get, (*segment.saved, *segment.outputs)), "activations")

    def _leave_backward(self, index: int) -> None:
        super()._leave_backward(index)
        if index in self._steps:
            grads = filter(None, self._program.steps[index].segment.input_grads)
            self._fix(map(self._locals.get, grads), "activations")
