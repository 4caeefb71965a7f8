"""Records each distinct segment after each pass. Passes rewrite graphs in place, so it copies at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from parcomp.codegen.expressions import Printer
from parcomp.codegen.names import Scope, name_nodes, name_values
from parcomp.ir.exchanges import is_collective
from parcomp.ir.graph import ancestors, is_check, is_item, is_view, packet, shape, val
from parcomp.ir.launch import Launch, launches
from parcomp.ir.layout import WHOLE, Layout
from parcomp.ir.program import Placement, Program, Segment, span
from parcomp.ir.schedule import Phase
from parcomp.passes.origins import origins


@dataclass(frozen=True)
class Result:
    name: str  # as in generated code
    type: str
    val: torch.Tensor
    layout: Layout | None  # None between the calls that one operator of the model's came to
    placement: Placement | None  # None where backward does not need it, or nothing has been chosen yet
    role: str  # what it is to the segment's caller, if anything


@dataclass(frozen=True)
class Box:
    """A call with its results, or a value that a pass is given. A call that is recomputed has two boxes."""

    kind: str  # "input", "weight", "call", "view" or "collective"
    phase: Phase
    operator: str
    results: tuple[Result, ...]
    reads: tuple[tuple[int, int], ...] = ()  # an earlier box, and which of its results
    module: str = ""
    line: str = ""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    name: str  # after the last pass, that of its functions in generated code
    steps: tuple[int, ...]
    layers: tuple[str, ...]
    boxes: tuple[Box, ...]  # each pass's in the order in which they run


class Stages:
    """Give it to the pipeline as `watch`. Of a pass that runs again, the last result stays."""

    def __init__(self) -> None:
        self.passes: dict[str, tuple[Snapshot, ...]] = {}

    def __call__(self, name: str, program: Program) -> None:
        self.passes[name] = snapshots(program)


def snapshots(program: Program) -> tuple[Snapshot, ...]:
    users: dict[Segment, list[int]] = defaultdict(list)
    for index, step in enumerate(program.steps):
        users[step.segment].append(index)
    values, titles = name_values(program), Scope()
    found = []
    for segment, indices in users.items():
        steps = [program.steps[index] for index in indices]
        inputs, outputs = ([values[x] for x in given] for given in (steps[0].inputs, steps[0].outputs))
        ordered = _ordered(segment)
        names = name_nodes(ordered, inputs, outputs, Scope([*program.symbols.names(), "w", "dw"]))
        layers = dict.fromkeys(program.storage.units[x.layer].name for x in steps if x.layer is not None)
        boxes = _Boxes(ordered, names, Printer(program.symbols, names)).all()
        found.append(Snapshot(titles.take(segment.name), tuple(indices), tuple(layers), boxes))
    return tuple(found)


def _ordered(segment: Segment) -> Segment:
    """Until placement orders them, forward is what the outputs need and backward is the rest."""
    if segment.forward:
        return segment
    calls = [node for node in segment.graph.nodes if node.op == "call_function"]
    needed = ancestors([*segment.outputs, *filter(is_check, calls)]) if segment.cotangents else set(calls)
    needed.update([node for node in calls if is_item(node) and node.args[0] in needed])
    return replace(
        segment,
        cotangents=segment.cotangents or (None,) * len(segment.outputs),
        forward=tuple(node for node in calls if node in needed),
        backward=tuple(node for node in calls if node not in needed),
    )


class _Boxes:
    def __init__(self, segment: Segment, names: Mapping[Node, str], printer: Printer) -> None:
        self._segment, self._names, self._printer = segment, names, printer
        self._origins = origins(segment.graph)
        self._is_split = any("layout" in origin for origin in self._origins.values())
        self._types: dict[object, str] = {}
        again = {*segment.backward, *segment.byproducts.values()} & segment.placements.keys()
        self._placements = dict.fromkeys(again, Placement.RECOMPUTE)
        self._placements |= dict.fromkeys(segment.saved, Placement.KEEP)
        self._placements |= dict.fromkeys(segment.offloaded, Placement.OFFLOAD)
        self._roles: dict[Node | None, str] = dict.fromkeys(segment.outputs, "output")
        for x, grad in zip(segment.inputs, segment.input_grads, strict=False):
            self._roles[grad] = f"gradient of {names[x]}"
        for weight, grad in segment.weight_grads.items():
            self._roles[grad] = f"gradient of {', '.join(span(weight).names)}"

    def all(self) -> tuple[Box, ...]:
        segment = self._segment
        boxes: list[Box] = []
        places: dict[Node, tuple[int, int]] = {}

        def add(box: Box, made: list[Node]) -> None:
            places.update({x: (len(boxes), index) for index, x in enumerate(made)})
            boxes.append(replace(box, results=tuple(map(self._result, made))))

        passes = (segment.forward, segment.inputs), (segment.backward, segment.cotangents)
        for phase, (nodes, given) in zip(Phase, passes, strict=True):
            for x in filter(None, given):
                add(Box("input", phase, "input", ()), [x])
            calls, running = launches(segment, nodes), set(nodes)
            for x in dict.fromkeys(x for launch in calls for x in launch.inputs if "span" in x.meta):
                notes = (*span(x).names, *["frozen"] * (not span(x).trained))
                add(Box("weight", phase, "weight", (), notes=notes), [x])
            for launch in calls:
                reads = tuple(places[x] for x in launch.inputs if x in places)
                add(self._call(launch, phase, reads), _made(launch, running))
        return tuple(boxes)

    def _call(self, launch: Launch, phase: Phase, reads: tuple[tuple[int, int], ...]) -> Box:
        node, origin = launch.node, self._origins[launch.node]
        kind = "collective" if is_collective(node) else "view" if is_view(node) else "call"
        operator = launch.kernel or getattr(packet(node), "__name__", str(node.target))
        notes = tuple(self._notes(launch, phase))
        return Box(kind, phase, operator, (), reads, origin.get("module", ""), origin.get("line", ""), notes)

    def _notes(self, launch: Launch, phase: Phase) -> Iterator[str]:
        if phase is Phase.BACKWARD and launch.node in self._segment.placements:
            yield "runs again in backward"
        if (launch.kernel or "").startswith("linear_gated"):
            yield "includes the GEMM before the gate, which runs in both passes"
        if launch.node in self._segment.overwriting:
            yield "writes over an argument"
        if launch.node in self._segment.deferred:
            yield "leaves its residual to the norm after it"

    def _result(self, node: Node) -> Result:
        # Printing a symbolic size is slow, and a segment has few distinct shapes.
        key: tuple[Any, ...] = (val(node).dtype, *(getattr(n, "expr", n) for n in shape(node)))
        if key not in self._types:
            self._types[key] = self._printer.type_of(node)
        return Result(
            self._names.get(node, node.name),
            self._types[key],
            val(node),
            self._origins[node].get("layout") if self._is_split else WHOLE,
            self._placements.get(node),
            self._roles.get(node, ""),
        )


def _made(launch: Launch, running: set[Node]) -> list[Node]:
    items = {user.args[1]: user for user in launch.node.users if is_item(user) and user in running}
    made = [launch.node, *(items[index] for index in sorted(items)), launch.byproduct]  # type: ignore[type-var]
    return [x for x in made if x is not None and isinstance(val(x), torch.Tensor)]
