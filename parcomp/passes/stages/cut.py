"""Cuts a program's steps into stages, and finds what passes between them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from parcomp.errors import PlanError
from parcomp.ir.program import Program, Step, Value


def turns(program: Program) -> list[int]:
    """For each step, the furthest unit that has been read. The step runs where that unit is first held."""
    reach, found = 0, []
    for step in program.steps:
        found.append(reach := max((reach, *step.units)))
    return found


def units_of_stages(program: Program, firsts: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Each stage has the units from its first up to the next one's, and any earlier one that it reads."""
    bounds = [*firsts, len(program.storage.units)]
    stages = [set(range(start, stop)) for start, stop in itertools.pairwise(bounds)]
    for step, turn in zip(program.steps, turns(program), strict=True):
        stages[sum(first <= turn for first in firsts) - 1].update(step.units)
    return tuple(tuple(sorted(units)) for units in stages)


def stage_of_steps(program: Program) -> list[int]:
    storage = program.storage
    home = {unit: stage for stage, units in reversed(list(enumerate(storage.stages))) for unit in units}
    found = [home[turn] for turn in turns(program)]
    for step, stage in zip(program.steps, found, strict=True):
        for unit in (unit for unit in step.units if unit not in storage.stages[stage]):
            raise PlanError(
                f"this call reads the weights of {storage.units[unit].name} in stage {stage}, and the "
                "call that compile cut the pipeline by did not. Pass compile an example= like this call."
            )
    return found


def accumulating(program: Program) -> Program:
    """Every microbatch adds its weight gradients to those of the others."""
    return program.map_segments(lambda x: replace(x, accumulated=frozenset(x.weight_grads)))


def part(program: Program, stages: Sequence[int]) -> Program:
    """These stages' steps as a program, whose inputs and outputs are whatever enters and leaves them."""
    places = stage_of_steps(program)
    steps = [step for step, stage in zip(program.steps, places, strict=True) if stage in stages]
    others = (step for step, stage in zip(program.steps, places, strict=True) if stage not in stages)
    wanted = {*results_of(program), *(x for step in others for x in step.inputs)}
    made = [x for step in steps for x in step.outputs]
    return replace(
        program,
        inputs=tuple(x for x in dict.fromkeys(x for step in steps for x in step.inputs) if x not in made),
        steps=tuple(steps),
        outputs=tuple(x for x in made if x in wanted),
        updates=(),
        units=tuple(sorted({unit for stage in stages for unit in program.storage.stages[stage]})),
    )


def results_of(program: Program) -> tuple[Value, ...]:
    return *program.outputs, *(new for _, new in program.updates)


def crossings(program: Program) -> tuple[list[tuple[Value, ...]], list[tuple[Value, ...]]]:
    """After each stage but the last: the values that go on, and those whose gradient comes back.

    A value that a later stage reads is handed on by the stages in between. They are in the order of their
    readers, since a model may make its masks in the order of a set, which differs between processes.
    """
    made: dict[Value, int] = {}
    read: dict[Value, int] = {}
    returned: dict[Value, int] = {}
    seeded: set[Value] = set()
    for step, stage in zip(program.steps, stage_of_steps(program), strict=True):
        read |= dict.fromkeys(step.inputs, stage)
        returned |= dict.fromkeys(_with_gradients(step), stage)
        made |= dict.fromkeys(step.outputs, stage)
        seeded.update(x for x, seed in zip(step.outputs, step.segment.cotangents, strict=True) if seed)
    edges = range(len(program.storage.stages) - 1)
    return (
        [tuple(x for x in read if x in made and made[x] <= edge < read[x]) for edge in edges],
        [tuple(x for x in read if x in seeded and made[x] <= edge < returned.get(x, 0)) for edge in edges],
    )


def _with_gradients(step: Step) -> list[Value]:
    return [x for x, grad in zip(step.inputs, step.segment.input_grads, strict=True) if grad is not None]
