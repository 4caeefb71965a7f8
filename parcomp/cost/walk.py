"""Follows a rank's allocations task by task, freeing what the generated code frees when it frees it."""

import functools
from collections import Counter
from dataclasses import dataclass

from torch.fx import Node

from parcomp.cost.allocations import effects
from parcomp.cost.job import Job
from parcomp.ir.graph import val
from parcomp.ir.program import Program, Value, dying_values
from parcomp.ir.schedule import Action, Phase, Task
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime import buffers
from parcomp.runtime.fp8 import table_of
from parcomp.runtime.pinned import pinned_bytes
from parcomp.runtime.storage import Storage

CATEGORIES = ("parameters", "gradients", "optimizer", "buffers", "activations", "temporaries")
_MASTER = buffers.MASTER_DTYPE.itemsize


def resident(storage: Storage, plan: Plan) -> tuple[Counter[str], Counter[str]]:
    """What the optimizer's step finds on the device, and on the host. No call can need less."""
    shard = settled(plan.shard)
    slices = [unit.trained.own(shard) for unit in storage.units]
    allocated = pinned_bytes if buffers.masters_on_host(plan) else int
    masters = sum(allocated(_MASTER * size) for size in slices)
    frozen = sum(unit.frozen.own(shard) for unit in storage.units)
    state = Counter(parameters=masters, gradients=masters, optimizer=plan.optimizer_bytes * sum(slices))
    shared = (buffers.weight_buffers, buffers.gradient_buffers, buffers.staging_buffers)
    device = Counter(
        parameters=frozen * buffers.DTYPES[plan.precision].itemsize,
        buffers=sum(pool(storage, plan).nbytes for pool in shared),
    )
    return (device, state) if buffers.masters_on_host(plan) else (device + state, Counter())


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, which lasts while any variable refers to it or to a view of it."""

    size: int
    category: str
    holders: int = 1


class Walk:
    """`run` is given a schedule's tasks in order, and hands each to the method named after its action."""

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job, self._plan = program, job, job.plan
        device, _ = resident(self._program.storage, job.plan)
        self._accumulates = job.plan.accumulate > 1 or job.plan.live_calls > 1
        device["gradients"] *= self._accumulates
        if program.storage.fp8:  # What a call holds of its survey, nearly all of it in bf16.
            device["buffers"] += 2 * table_of(program.storage).size
        self._live = {name: device[name] for name in CATEGORIES}
        self._high, self._most = self._live, 0
        self._effects = functools.cache(functools.partial(effects, job=job))
        self._dying = dying_values(self._program)
        # The variables of the module's forward and backward, and of the running step's function.
        self._values = self._inputs()
        self._grads: dict[Value, Block] = {}
        self._saved: dict[int, dict[Node, Block]] = {}
        self._locals: dict[Node, Block] = {}
        self._sent: dict[Node, list[Block]] = {}
        self._weights: dict[int, Block] = {}
        self._gradients: dict[int, Block] = {}
        self._away: dict[int, list[Block]] = {}
        self.pending: dict[str, int] = {}  # what a call holds between its passes
        self.offloaded = 0

    def run(self, task: Task) -> dict[str, int]:
        """The memory in use at the task's highest point."""
        if task.phase is Phase.BACKWARD and not self.pending:
            held = sum(block.size for block in self._weights.values())
            self.pending = {"activations": self._live["activations"], "buffers": held}
        self._most = -1
        getattr(self, f"_{task.action.name.lower()}")(task)
        self._mark()
        return self._high

    def _inputs(self) -> dict[Value, Block]:
        return {x: self._new(self._job.bytes(x.val), "activations") for x in self._program.inputs}

    def _new(self, size: int, category: str = "temporaries") -> Block:
        self._live[category] += size
        return Block(size, category)

    def _share(self, block: Block | None) -> Block:
        """A weight's view has no block."""
        if block is None:
            return self._new(0)
        block.holders += 1
        return block

    def _free(self, *blocks: Block | None) -> None:
        for block in filter(None, blocks):
            block.holders -= 1
            self._live[block.category] -= 0 if block.holders else block.size

    def _relabel(self, block: Block, category: str) -> None:
        self._live[block.category] -= block.size
        self._live[category] += block.size
        block.category = category

    def _mark(self, scratch: int = 0) -> None:
        if (total := sum(self._live.values()) + scratch) > self._most:
            self._most = total
            self._high = self._live | {"temporaries": self._live["temporaries"] + scratch}

    def _gather(self, task: Task) -> None:
        if task.fills and task.fills.turn is None:
            elements = sum(buffers.gathered_sizes(self._program.storage.units[task.subject], self._plan))
            size = elements * buffers.DTYPES[self._plan.precision].itemsize
            self._weights[task.subject] = self._new(size, "buffers")

    def _release(self, task: Task) -> None:
        self._free(self._weights.pop(task.subject))

    def _claim(self, task: Task) -> None:
        self._finish_reductions(task)
        if task.fills and task.fills.turn is None:
            elements = self._program.storage.units[task.subject].trained.size
            size = elements * buffers.DTYPES[self._plan.reduce].itemsize
            self._gradients[task.subject] = self._new(size, "buffers")

    def _finish_reductions(self, task: Task) -> None:
        self._free(*(self._gradients.pop(unit, None) for unit in task.frees))

    _sum_copies = _finish_reductions

    def _reduce(self, task: Task) -> None:
        if self._accumulates or buffers.masters_on_host(self._plan):
            return
        if self._plan.shard == 1 and self._plan.reduce == "fp32":
            self._relabel(self._gradients.pop(task.subject), "gradients")
        else:
            elements = self._program.storage.units[task.subject].trained.own(settled(self._plan.shard))
            self._new(_MASTER * elements, "gradients")

    def _offload(self, task: Task) -> None:
        saved = self._saved[task.subject]
        copied = {saved[x] for x in self._program.steps[task.subject].segment.offloaded}
        self.offloaded += sum(block.size for block in copied)

    def _drop(self, task: Task) -> None:
        saved, offloaded = self._saved[task.subject], self._program.steps[task.subject].segment.offloaded
        self._away[task.subject] = [saved.pop(x) for x in offloaded]
        self._free(*self._away[task.subject])

    def _reload(self, task: Task) -> None:
        saved, offloaded = self._saved[task.subject], self._program.steps[task.subject].segment.offloaded
        copies: dict[Block, Block] = {}
        for x, old in zip(offloaded, self._away.pop(task.subject), strict=True):
            new = self._share(copies[old]) if old in copies else self._new(old.size, "activations")
            saved[x] = copies[old] = new

    def _compute(self, task: Task) -> None:
        found = self._effects(self._program.steps[task.subject].segment, task.phase)
        if not task.part:
            self._enter(task)
        variables = self._locals
        for fresh, aliases, scratch, sent, launch, dead in found[task.calls.start : task.calls.stop]:
            for x, size in fresh:
                variables[x] = self._new(size)
            for x, source in aliases:
                variables[x] = self._share(variables.get(source))
            if fresh or scratch:
                self._mark(scratch)
            if sent:
                self._sent[launch.node] = [self._share(variables.get(x)) for x in sent]
            for x in launch.awaited:
                self._free(*self._sent.pop(x))
            for x in dead:
                self._free(variables.pop(x, None))
        # A step ends in computation, if only in an empty stretch that waits for its last collective.
        if task.action is Action.COMPUTE and task.calls.stop == len(found):
            (self._leave_forward if task.phase is Phase.FORWARD else self._leave_backward)(task.subject)
            self._free(*variables.values())

    _exchange = _compute

    def _enter(self, task: Task) -> None:
        step = self._program.steps[task.subject]
        if task.phase is Phase.FORWARD:
            given = zip(step.segment.inputs, step.inputs, strict=True)
            self._locals = {node: self._share(self._values[value]) for node, value in given}
            return
        self._locals = self._saved.pop(task.subject)
        for node, value in zip(step.segment.cotangents, step.outputs, strict=True):
            if node is not None:
                self._locals[node] = (
                    self._grads.pop(value) if value in self._grads else self._new(self._job.bytes(val(node)))
                )

    def _leave_forward(self, index: int) -> None:
        step = self._program.steps[index]
        self._saved[index] = {x: self._share(self._locals.get(x)) for x in step.segment.saved}
        for block in self._saved[index].values():
            self._relabel(block, "activations")
        for node, value in zip(step.segment.outputs, step.outputs, strict=True):
            self._values[value] = self._share(self._locals.get(node))
        self._free(*(self._values.pop(value) for value in self._dying[index]))

    def _leave_backward(self, index: int) -> None:
        step = self._program.steps[index]
        for node, value in zip(step.segment.input_grads, step.inputs, strict=True):
            if node is None:
                continue
            earlier = self._grads.get(value)
            self._grads[value] = self._new(earlier.size) if earlier else self._share(self._locals.get(node))
            self._mark()
            self._free(earlier)
