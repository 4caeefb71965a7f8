"""Calls a program's segments and values what its generated code calls them, and groups equal layers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node

from parcomp.codegen.names import Scope, name_nodes, name_values
from parcomp.ir.program import Program, Segment
from parcomp.runtime.storage import Unit

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Named(NamedTuple):
    segment: Segment
    name: str
    steps: list[int]
    values: dict[Node, str]


def name_segments(program: Program) -> list[Named]:
    users: dict[Segment, list[int]] = defaultdict(list)
    for index, step in enumerate(program.steps):
        users[step.segment].append(index)
    values, functions, found = name_values(program), Scope(), []
    for segment, steps in users.items():
        first = program.steps[steps[0]]
        inputs, outputs = ([values[x] for x in given] for given in (first.inputs, first.outputs))
        names = name_nodes(segment, inputs, outputs, Scope([*program.symbols.names(), "w", "dw"]))
        found.append(Named(segment, functions.take(segment.name), steps, names))
    return found


def pattern(name: str) -> str:
    """With a star for the layer's number."""
    return _NUMBER.sub("*", name, count=1)


def unit_name(unit: Unit) -> str:
    """That of equal layers, or else the modules whose weights it holds."""
    if unit.is_layer:
        return pattern(unit.name)
    slots = (*unit.trained.slots, *unit.frozen.slots)
    modules = list(dict.fromkeys(slot.name.rpartition(".")[0] or slot.name for slot in slots))
    return ", ".join(modules) if len(modules) < 3 else f"{modules[0]} and {len(modules) - 1} more"


def spanned(names: Iterable[str]) -> str:
    """Names that differ in their layer's number, as in "model.layers.0-3,7"."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name in dict.fromkeys(names):
        number = _NUMBER.search(name)
        groups[tuple(_NUMBER.split(name, maxsplit=1))] += [int(number[0])] if number else []
    return ", ".join(_runs(sorted(numbers)).join(around) for around, numbers in groups.items())


def _runs(numbers: list[int]) -> str:
    given = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in given] for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
