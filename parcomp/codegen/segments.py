"""Prints a segment as a forward function and a backward function."""

from collections.abc import Iterator, Sequence

from torch.fx import Node

from parcomp.codegen.expressions import Printer
from parcomp.codegen.names import Scope, comment, name_nodes
from parcomp.ir.exchanges import group_of
from parcomp.ir.graph import val
from parcomp.ir.launch import launches
from parcomp.ir.operators import is_random
from parcomp.ir.program import Segment, span
from parcomp.ir.schedule import Phase
from parcomp.ir.sizes import Symbols
from parcomp.ir.statements import Statement, statements, stores
from parcomp.runtime.fp8 import SCALE_STRIDE

_COMMENT_COLUMN = 88


def annotate(code: str, note: str) -> str:
    return f"{code:<{_COMMENT_COLUMN - 2}}  # {note}" if note else code


def pack(names: Sequence[str]) -> str:
    """Names as the left side of an assignment that unpacks."""
    return ", ".join(names) + ("," if len(names) == 1 else "")


class Functions:
    """A segment's two functions, and what a caller must pass them."""

    def __init__(
        self, segment: Segment, name: str, inputs: list[str], outputs: list[str], symbols: Symbols
    ) -> None:
        self.segment, self.name = segment, name
        scope = Scope(symbols.names())
        units = sorted({span(weight).unit for weight in segment.weights})
        self._flats = {unit: scope.take("w") for unit in units}
        self._grad_flats = {unit: scope.take("dw") for unit in units}
        self._names = name_nodes(segment, inputs, outputs, scope)
        self._seeds = {node: scope.take("seed") for node in segment.forward if is_random(node)}
        self._printer = Printer(symbols, self._names)
        self._saved = [self._names[node] for node in segment.saved]
        self._saved += [seed for node, seed in self._seeds.items() if node in segment.backward]
        self.saves = bool(self._saved)
        self.forward_extras = self._extras(segment.forward, symbols) + ["draw"] * bool(self._seeds)
        self.backward_extras = self._extras(segment.backward, symbols)

    def _extras(self, nodes: tuple[Node, ...], symbols: Symbols) -> list[str]:
        """The last parameters of a pass's function, which its caller has under the same names."""
        calls = launches(self.segment, nodes)
        sizes = symbols.names(size for launch in calls for size in self._printer.sizes(launch))
        return sizes + [group for group in ("tp", "cp", "ep") if group in map(group_of, nodes)]

    def forward(self) -> Iterator[str]:
        segment, names = self.segment, self._names
        parameters = [names[x] for x in segment.inputs] + [
            self._flats[u] for u in segment.units_read(segment.forward)
        ]
        parameters += self.forward_extras
        yield f"def {self.name}_forward({', '.join(parameters)}):"
        for x in segment.inputs:
            yield f"    # {names[x]}: {self._printer.type_of(x)}{', offloaded' * (x in segment.offloaded)}"
        yield from self._body(Phase.FORWARD)
        returned = [names[x] for x in segment.outputs] + [f"[{', '.join(self._saved)}]"] * self.saves
        yield f"    return {', '.join(returned)}".rstrip()

    def backward(self) -> Iterator[str]:
        segment, names = self.segment, self._names
        parameters = [names[x] for x in segment.cotangents if x is not None] + ["saved"] * self.saves
        parameters += [self._flats[unit] for unit in segment.units_read(segment.backward)]
        parameters += [self._grad_flats[unit] for unit in segment.units_written] + self.backward_extras
        yield f"def {self.name}_backward({', '.join(parameters)}):"
        if self.saves:
            yield f"    {pack(self._saved)} = saved"
            yield "    saved.clear()"
        returned = [grad for grad in segment.input_grads if grad is not None]
        yield from self._body(Phase.BACKWARD)
        if returned:
            yield f"    return {', '.join(names[grad] for grad in returned)}"

    def _body(self, phase: Phase) -> Iterator[str]:
        segment, names = self.segment, self._names
        body, stored = statements(segment, phase), stores(segment, phase)
        for weight in dict.fromkeys(x for s in body for x in s.launch.inputs if "span" in x.meta):
            flat = f"{self._flats[span(weight).unit]}.{'trained' if span(weight).trained else 'frozen'}"
            note = "" if span(weight).is_scale else comment(", ".join(span(weight).names))
            yield annotate(f"    {names[weight]} = {_gathered(flat, weight)}", note)
        for grad in (grad for grad in stored if grad not in segment.backward):
            yield from self._store(grad, stored[grad])
        for statement in body:
            yield from self._statement(statement, in_backward=phase is Phase.BACKWARD)
            yield from (f"    {group_of(x)}.wait({names[x]})" for x in statement.launch.awaited)
            for x in statement.made:
                if x in segment.zeroed:
                    yield annotate(f"    {names[x]} = torch.zeros_like({names[x]})", "no gradient comes here")
                yield from self._store(x, stored.get(x, []))
            if statement.dead and statement is not body[-1]:
                yield f"    del {', '.join(names[x] for x in statement.dead)}"

    def _statement(self, statement: Statement, in_backward: bool) -> Iterator[str]:
        launch, made = statement.launch, statement.made
        destinations = {keyword: self._destination(weight) for keyword, weight in statement.direct.items()}
        node, code = launch.node, self._printer.call(launch, destinations)
        if made:
            targets = [self._names[x] if x is not None else "_" for x in statement.bound]
            is_several = launch.byproduct or isinstance(val(node), tuple | list)
            code = f"{pack(targets) if is_several else targets[0]} = {code}"
        notes = [self._printer.type_of(made[0])] if made else []
        notes += ["recomputed"] * (in_backward and node in self.segment.placements)
        notes += ["offloaded"] * (not in_backward and any(x in self.segment.offloaded for x in made))
        if node in self._seeds:
            if not in_backward:
                apart = (f"{word}=True" for word in ("own", "share") if f"{word}_seed" in node.meta)
                yield f"    {self._seeds[node]} = draw({', '.join(apart)})"
            yield f"    with seeded({self._seeds[node]}, device):"
            code = f"    {code}"
        yield annotate(f"    {code}", ", ".join(notes))

    def _destination(self, weight: Node) -> str:
        return _view(self._grad_flats[span(weight).unit], weight)

    def _store(self, grad: Node, weights: list[Node]) -> Iterator[str]:
        for weight in weights:
            method = "add_" if weight in self.segment.accumulated else "copy_"
            yield f"    {self._destination(weight)}.{method}({self._names[grad]})"


def _gathered(flat: str, weight: Node) -> str:
    fp8 = span(weight).fp8
    if fp8.vectors_at is None:
        return _view(flat, weight)
    if fp8.scale is None:
        return _view(f"{flat}.vectors", weight, fp8.vectors_at)
    if span(weight).is_scale:
        return f"{flat}.scales[{fp8.scale * SCALE_STRIDE}]"
    return _view(f"{flat}.matrices", weight)


def _view(flat: str, weight: Node, start: int = 0) -> str:
    covered = span(weight)
    piece = f"{flat}[{covered.offset - start}:{covered.stop - start}]"
    return piece if len(covered.shape) == 1 else f"{piece}.view({', '.join(map(str, covered.shape)) or '()'})"
