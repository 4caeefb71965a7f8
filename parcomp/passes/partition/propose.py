"""Finds the legal ways to split a program: layouts spread from value to value through the rules."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx as nx
import numpy as np
from torch.fx import Node

from parcomp.ir.graph import is_foreign, is_item, operands, outputs, shape
from parcomp.ir.layout import PARTIAL, WHOLE, Layout, Rows, overlaps
from parcomp.ir.operators import is_random
from parcomp.ir.program import Program, Segment, Value, span
from parcomp.passes.partition import pins
from parcomp.passes.partition.rules import rules_for
from parcomp.passes.partition.strategy import Rule, Site, Strategy
from parcomp.runtime.cuts import Cut, Split

_MOST_LAYOUTS = 10  # for one value
# A matrix is cut at multiples of this where it is wide enough, for 16-byte loads in every GEMM.
_GRAIN = 8


@dataclass(eq=False)
class Junction:
    """Placeholders that must have one layout: those of a weight, or of values that pass between steps."""

    readers: list[Node] = field(default_factory=list)
    feeders: list[tuple[Segment, int]] = field(default_factory=list)  # outputs, which are converted to it
    parameters: list[str] = field(default_factory=list)
    values: int = 0  # how many pass through it in one call
    is_edge: bool = False  # whether it is an input or an output of the program, and so whole
    options: list[Layout] = field(default_factory=list)


class Proposals:
    """Each call's strategies and each junction's layouts. With `stored`, weights stay as they are split."""

    def __init__(self, program: Program, stored: bool) -> None:
        self.ranks, self.stored = program.storage.tp, stored
        self.runs = Counter(step.segment for step in program.steps)
        self.junctions = _junctions(program)
        self.junction_of = {reader: junction for junction in self.junctions for reader in junction.readers}
        self.calls = [node for segment in self.runs for node in segment.graph.nodes if _is_call(node)]
        self.active = _active(program)
        self.strategies: dict[Node, dict[Strategy, Rule | None]] = {
            node: {Strategy.whole(node): None} for node in self.calls
        }
        self._layouts: dict[Node | Junction, list[Layout]] = defaultdict(list)
        self._seed()
        self._spread()
        for junction in self.junctions:
            junction.options = self._options(junction)
        for node in self.calls:
            self.strategies[node] = pins.narrowed(node, self.strategies[node], must_hold=not stored)

    def _proposed(self, value: Node) -> list[Layout]:
        return self._layouts[self.junction_of.get(value, value)]

    def _propose(self, holder: Node | Junction, layout: Layout) -> None:
        known = self._proposed(holder) if isinstance(holder, Node) else self._layouts[holder]
        if layout is not WHOLE and layout not in known and len(known) < _MOST_LAYOUTS:
            known.append(layout)

    def _seed(self) -> None:
        for junction in (junction for junction in self.junctions if junction.parameters):
            weight = junction.readers[0]
            if self.stored:
                self._propose(junction, span(weight).split or WHOLE)
            elif len(shape(weight)) > 1:
                for dim, n in enumerate(shape(weight)):
                    if n >= self.ranks:
                        grain = _GRAIN if n >= _GRAIN * self.ranks else 1
                        self._propose(junction, Split(dim, Cut.even(n, self.ranks, grain)))

    def _spread(self) -> None:
        """Backwards first, so that what a fused weight's readers want is known when it is reached."""
        calls = [node for node in self.calls if node in self.active and rules_for(node) and outputs(node)]
        seen: dict[Node, int] = {}
        for _ in range(len(calls)):
            before = sum(map(len, self._layouts.values()))
            for node in (*reversed(calls), *calls):
                site = Site(node, self.ranks, self._proposed)
                if (count := sum(len(self._proposed(port)) for port in site.ports)) != seen.get(node):
                    seen[node] = count
                    self._visit(site)
            for junction in self.junctions:
                for output in (segment.outputs[index] for segment, index in junction.feeders):
                    for layout in (*self._proposed(output), *self._layouts[junction]):
                        for holder in (output, junction) if layout is not PARTIAL else ():
                            self._propose(holder, layout)
            if sum(map(len, self._layouts.values())) == before:
                return

    def _visit(self, site: Site) -> None:
        node = site.node
        for rule in rules_for(node):
            for value, layout in list(rule.suggestions(site)):
                self._propose(value, layout)
            for strategy in list(rule.strategies(site)):
                # The holders of a shared range would draw different numbers for it, and each has only an
                # addend of its gradient.
                needs_one_holder = is_random(node) or (is_foreign(node) and node.meta["needs_grad"])
                is_shared = any(map(overlaps, strategy.outputs))
                if strategy in self.strategies[node] or (needs_one_holder and is_shared):
                    continue
                self.strategies[node][strategy] = rule
                for port, layout in zip(site.ports, strategy.layouts, strict=True):
                    if layout is not PARTIAL or port in outputs(node):
                        self._propose(port, layout)

    def _options(self, junction: Junction) -> list[Layout]:
        if junction.is_edge or not any(reader in self.active for reader in junction.readers):
            return [WHOLE]
        if not junction.parameters:
            return [WHOLE, *self._layouts[junction]]
        if self.stored:
            return [span(junction.readers[0]).split or WHOLE]
        if any(pins.forbids(user) for reader in junction.readers for user in reader.users):
            return [WHOLE]
        return [WHOLE, *(x for x in self._layouts[junction] if not isinstance(x, Rows) and _can_be_stored(x))]


def _is_call(node: Node) -> bool:
    return node.op == "call_function" and not is_item(node)


def _can_be_stored(layout: Layout) -> bool:
    """The holders of a shared range sum its gradient slice by slice, so it must lie alike on all of them."""
    if not isinstance(layout, Split) or not layout.cut.overlaps:
        return isinstance(layout, Split)
    mask = layout.cut.mask
    position = np.ma.array(mask.cumsum(1), mask=~mask)
    return len(set(layout.cut.lengths)) == 1 and bool((position.min(0) == position.max(0)).all())


def _junctions(program: Program) -> list[Junction]:
    links: nx.Graph[object] = nx.Graph()
    for step in program.steps:
        links.add_edges_from(zip(step.inputs, step.segment.inputs, strict=True))
        links.add_edges_from((value, (step.segment, i)) for i, value in enumerate(step.outputs))
        links.add_edges_from((program.slot(step, weight).name, weight) for weight in step.segment.weights)
    edge = {*program.inputs, *program.outputs, *(new for _, new in program.updates)}
    order = {member: i for i, member in enumerate(links)}

    def junctions() -> Iterator[Junction]:
        for component in nx.connected_components(links):
            members = sorted(component, key=order.__getitem__)  # Every rank must number them alike.
            yield Junction(
                readers=[x for x in members if isinstance(x, Node)],
                feeders=[x for x in members if isinstance(x, tuple)],
                parameters=[x for x in members if isinstance(x, str)],
                values=sum(isinstance(x, Value) for x in members),
                is_edge=not edge.isdisjoint(members),
            )

    return list(junctions())


def _active(program: Program) -> set[Node]:
    """What depends on a weight or takes a gradient. The rest, such as masks and positions, stays whole."""
    active: set[Node] = set()
    live: set[object] = set()
    done = set()
    for step in program.steps:
        segment = step.segment
        fed = tuple(x for value, x in zip(step.inputs, segment.inputs, strict=True) if value in live)
        if (segment, fed) not in done:
            done.add((segment, fed))
            active.update(fed, segment.weights)
            for node in segment.graph.nodes:
                if node.meta.get("needs_grad") or not active.isdisjoint(operands(node)):
                    active.add(node)
        live.update(value for value, x in zip(step.outputs, segment.outputs, strict=True) if x in active)
    return active
