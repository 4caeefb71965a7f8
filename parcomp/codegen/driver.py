"""Prints the schedule's tasks, in the order of issue, as the module's `forward` and `backward`.

An edge into the compute stream is a `wait`. An edge out of it needs no line: a gather or a reduction starts
after all the computation that was issued before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from parcomp.codegen.loops import Index, Line, Turn, roll
from parcomp.codegen.segments import Functions
from parcomp.ir.program import Segment, Value, differentiable, dying_values, span
from parcomp.ir.schedule import Access, Action, Phase, Schedule, Task

_WAITS = {Action.REDUCE: "grads.wait(", Action.RELOAD: "host.wait("}


class Driver:
    def __init__(
        self, schedule: Schedule, names: Mapping[Value, str], functions: Mapping[Segment, Functions]
    ) -> None:
        self._schedule, self._program = schedule, schedule.program
        self._names, self._functions = names, functions
        self._sizes = self._program.symbols.names()
        self._groups = self._program.groups + ["ep"] * (self._program.storage.ep > 1)
        self._host = ["host"] * schedule.offloads
        self._has_grad: set[Value] = set()
        self._dying = dying_values(self._program)
        self._buffers: dict[str, int] = defaultdict(int)
        for access in (task.fills for task in schedule.tasks):
            if access is not None and access.turn is not None:
                self._buffers[access.pool] = max(self._buffers[access.pool], access.turn + 1)

    def forward(self, name: str = "forward") -> Iterator[str]:
        program, names = self._program, self._names
        parameters = ["weights", *self._host, *self._groups, "draw"]
        parameters += [*(names[x] for x in program.inputs), *self._sizes]
        yield f"def {name}({', '.join(parameters)}):"
        yield "    saved = {}"
        yield from self._tasks(Phase.FORWARD)
        returned = [names[x] for x in (*program.outputs, *(new for _, new in program.updates))]
        yield f"    return [{', '.join(returned)}], saved"

    def backward(self, name: str = "backward") -> Iterator[str]:
        program = self._program
        seeded = [x for x, wanted in zip(program.outputs, differentiable(program), strict=True) if wanted]
        self._has_grad = set(seeded)
        parameters = ["weights", *self._host, *self._groups, "grads", "saved"]
        parameters += [*map(self._grad, seeded), *self._sizes]
        yield f"def {name}({', '.join(parameters)}):"
        yield from self._tasks(Phase.BACKWARD)
        returned = [f"{i}: {self._grad(x)}" for i, x in enumerate(program.inputs) if x in self._has_grad]
        yield f"    return {{{', '.join(returned)}}}"

    def _grad(self, value: Value) -> str:
        return f"grad_{self._names[value]}"

    def _tasks(self, phase: Phase) -> Iterator[str]:
        lines = [line for task in self._schedule.tasks if task.phase is phase for line in self._task(task)]
        return (f"    {line}" for line in roll(lines))

    def _task(self, task: Task) -> Iterator[Line]:
        if task.part:  # A step's function holds all its parts.
            return
        subject = Index(task.subject)
        if task.stream == "compute":
            awaited = (t for t in self._schedule.dag.predecessors(task) if t.action in _WAITS)
            yield from ((_WAITS[before.action], Index(before.subject), ")") for before in awaited)
        if task.action is Action.GATHER:
            yield "weights.prefetch(", subject, *self._buffer(task.fills), ")"
        elif task.action is Action.RELEASE:
            yield "weights.release(", subject, ")"
        elif task.action is Action.CLAIM and self._program.units is not None:
            return  # A pipeline holds each gradient for the whole call.
        elif task.action is Action.CLAIM:
            unwritten = self._unwritten(task.subject)
            zero = f", zero={unwritten}" if unwritten else ""
            yield "grads.claim(", subject, *self._buffer(task.fills), f"{zero})"
        elif task.action is Action.REDUCE:
            yield "grads.reduce(", subject, ")"
        elif task.action is Action.SUM_COPIES:
            yield ("grads.sum_copies()",)
        elif task.action is Action.OFFLOAD:
            segment = self._program.steps[task.subject].segment
            entries = [segment.saved.index(x) for x in segment.offloaded]
            yield "host.offload(", subject, ", saved[", subject, f"], {entries})"
        elif task.action in (Action.DROP, Action.RELOAD):
            yield f"host.{task.action.value}(", subject, ")"
        elif task.phase is Phase.FORWARD:
            yield from self._forward_step(task)
        else:
            yield from self._backward_step(task)

    def _buffer(self, access: Access | None) -> Line:
        if access is None or access.turn is None:
            return ()
        return ", buffer=", Turn(access.turn, self._buffers[access.pool])

    def _forward_step(self, task: Task) -> Iterator[Line]:
        step = self._program.steps[task.subject]
        functions = self._functions[step.segment]
        targets: list[Line] = [(self._names[x],) for x in step.outputs]
        targets += [("saved[", Index(task.subject), "]")] * functions.saves
        arguments = [*((self._names[x],) for x in step.inputs), *_weights(task)]
        arguments += [(name,) for name in functions.forward_extras]
        yield _assignment(targets, f"{functions.name}_forward", arguments)
        dead = (self._names[x] for x in self._dying[task.subject])
        yield from _deletion(dead, rebound=[self._names[x] for x in step.outputs])

    def _backward_step(self, task: Task) -> Iterator[Line]:
        step = self._program.steps[task.subject]
        segment = step.segment
        functions = self._functions[segment]
        given = [
            x for x, cotangent in zip(step.outputs, segment.cotangents, strict=True) if cotangent is not None
        ]
        arguments: list[Line] = [(self._grad(x),) for x in given]
        arguments += [("saved.pop(", Index(task.subject), ")")] * functions.saves
        arguments += [*_weights(task), *(("grads[", Index(access.unit), "]") for access in task.writes)]
        arguments += [(name,) for name in functions.backward_extras]
        found = [x for x, grad in zip(step.inputs, segment.input_grads, strict=True) if grad is not None]
        # A value that several steps read gets the sum of their gradients.
        targets = [f"_more_{self._names[x]}" if x in self._has_grad else self._grad(x) for x in found]
        yield _assignment([(target,) for target in targets], f"{functions.name}_backward", arguments)
        for value, target in zip(found, targets, strict=True):
            if value in self._has_grad:
                yield (f"{self._grad(value)} = {self._grad(value)} + {target}",)
        added = [target for x, target in zip(found, targets, strict=True) if x in self._has_grad]
        spent = [self._grad(x) for x in given if x not in self._program.outputs]
        yield from _deletion([*spent, *added], rebound=map(self._grad, found))
        self._has_grad.update(found)

    def _unwritten(self, unit: int) -> list[tuple[int, int]]:
        """The ranges of a unit's parameters that get no gradient from this program."""
        program = self._program
        written = {
            name
            for step in program.steps
            for weight in step.segment.weight_grads
            if step.units[span(weight).unit] == unit
            for name in program.parameters_in(step, weight)
        }
        slots = program.storage.units[unit].trained.slots
        return [(slot.offset, slot.stop) for slot in slots if slot.name not in written]


def _deletion(names: Iterable[str], rebound: Iterable[str]) -> Iterator[Line]:
    kept = set(rebound)
    if dead := [name for name in names if name not in kept]:
        yield (f"del {', '.join(dead)}",)


def _weights(task: Task) -> list[Line]:
    return [("weights.wait(", Index(access.unit), ")") for access in task.reads if access.pool == "weights"]


def _assignment(targets: Sequence[Line], function: str, arguments: Sequence[Line]) -> Line:
    def joined(pieces: Sequence[Line]) -> list[str | Index | Turn]:
        return [part for i, piece in enumerate(pieces) for part in ((", ", *piece) if i else piece)]

    return *joined(targets), *[" = "] * bool(targets), f"{function}(", *joined(arguments), ")"
