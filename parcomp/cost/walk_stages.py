"""Follows the allocations of a pipeline's rank, which has several microbatches under way."""

import functools
import operator

from parcomp.cost.job import Job
from parcomp.cost.walk import Block, Walk
from parcomp.ir.graph import val
from parcomp.ir.program import Program, Value
from parcomp.ir.schedule import Action, Phase, Task
from parcomp.runtime import buffers

_MASTER = buffers.MASTER_DTYPE.itemsize
_OF_UNITS = (Action.GATHER, Action.CLAIM)


class StageWalk(Walk):
    """One microbatch on a pipeline's rank, which always holds whole gradients and the weights that stay."""

    def __init__(self, program: Program, job: Job) -> None:
        super().__init__(program, job)
        assert job.in_flight is not None
        storage, plan = program.storage, job.plan
        turns = buffers.layers_in_turn(storage, plan)
        staying = (buffers.gathered_sizes(x, plan) for i, x in enumerate(storage.units) if i not in turns)
        width = buffers.DTYPES[plan.precision].itemsize
        self._new(sum(map(sum, staying)) * width * job.in_flight.weights, "buffers")
        whole = _MASTER * sum(unit.trained.size for unit in storage.units) * any(program.reached)
        self._new(whole * job.in_flight.gradients, "gradients")
        self._new(job.in_flight.bytes)
        self._in_flight = job.in_flight
        self._kept = [0] * len(job.in_flight.awaiting)  # by one microbatch, in each of this rank's stages

    def run(self, task: Task) -> dict[str, int]:
        if task.phase is Phase.BACKWARD and not self.pending:
            # A step's input is often the value that the step before it keeps.
            stages = {
                x: self._in_flight.stages[i] for i, saved in self._saved.items() for x in saved.values()
            }
            for block, stage in stages.items():
                self._kept[stage] += block.size
        return super().run(task)

    def of_others(self, task: Task) -> int:
        """Once all tasks have run: the most that other microbatches keep during this one's."""
        return 0 if task.action in _OF_UNITS else self._beside[self._in_flight.stages[task.subject]]

    @functools.cached_property
    def _beside(self) -> list[int]:
        """The walk has counted one microbatch in the running stage, and in each before it."""
        return [
            max(sum(map(operator.mul, counts, self._kept)) for counts in mixes) - sum(self._kept[: stage + 1])
            for stage, mixes in enumerate(self._in_flight.awaiting)
        ]

    def _inputs(self) -> dict[Value, Block]:
        """The call's own tensors are only viewed."""
        return {x: self._new(0) for x in self._program.inputs if x.source}

    def _enter(self, task: Task) -> None:
        step = self._program.steps[task.subject]
        for x, node in zip(step.inputs, step.segment.inputs, strict=True):
            if task.phase is Phase.FORWARD and x not in self._values:  # It comes from another stage.
                self._values[x] = self._new(self._job.bytes(val(node)))
        super()._enter(task)

    def _leave_forward(self, index: int) -> None:
        super()._leave_forward(index)
        if self._is_edge(index, index + 1):
            self._free(*(self._values.pop(x) for x in list(self._values) if not x.source))

    def _leave_backward(self, index: int) -> None:
        super()._leave_backward(index)
        if self._is_edge(index, index - 1):
            self._free(*(self._grads.pop(x) for x in list(self._grads)))

    def _is_edge(self, step: int, other: int) -> bool:
        stages = self._in_flight.stages
        return not 0 <= other < len(stages) or stages[other] != stages[step]

    def _gather(self, task: Task) -> None:
        pass

    _claim = _gather
