"""Picks one strategy for each call, as an integer program whose costs are bytes.

Moving nothing is cheapest, and splits nothing. So a matrix that stays whole is charged as if it moved its
operator's narrowest activation several times over. That is free of scale: a layer is split in one way whether
it is 64 or 16,384 wide, and a matrix as thin as a router's or an adapter's is worth no collective of its own.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from parcomp.ir.exchanges import leave
from parcomp.ir.graph import aten, operands, outputs, packet, val
from parcomp.ir.layout import PARTIAL, WHOLE, Layout, Rows, overlaps, share
from parcomp.passes.partition import pins
from parcomp.passes.partition.matrices import matrices, weights_behind
from parcomp.passes.partition.propose import Junction, Proposals
from parcomp.passes.partition.strategy import Strategy
from parcomp.runtime.cuts import Split

_WHOLE_MATRIX = 8.0  # times the activation; a gather and a reduce-scatter are 2, for two matrices or more
_PINNED = 100.0  # times that
_HELD = 0.01  # for each byte that a rank computes, which settles ties for sequence parallelism
_KEPT = 3.0  # for each byte between layers, which backward keeps under every plan
_REORDERED = 0.25  # more, for a collective whose parts are not end to end in the whole
# In typical activations: starting a collective, and taking a part of a whole.
_LATENCY, _LOCAL = 0.125, 0.002
_FEW_ROWS = 64
_NOMINAL = 128  # what every varying size counts as, so that the choice never depends on a call

Indicator = Mapping[Layout, list[int]]  # the variables of which one is 1 if a value has that layout


@dataclass(frozen=True)
class Choice:
    strategies: dict[Node, Strategy]
    layouts: dict[Junction, Layout]


def tokens_of(value: Node, rows: Rows) -> Any:
    """How many rows are dealt out."""
    return rows.count(val(value).shape)


def choose(proposals: Proposals, too_few: Collection[str] = ()) -> Choice:
    """`too_few` are counts of rows, as text, that must not be dealt out."""
    return _Problem(proposals, too_few).solve()


def _bytes(value: Node) -> float:
    def nominal(n: Any) -> int:
        expr = n.node.expr if isinstance(n, torch.SymInt) else None
        return n if expr is None else int(expr.subs(dict.fromkeys(expr.free_symbols, _NOMINAL)))

    return float(abs(math.prod(map(nominal, val(value).shape))) * val(value).dtype.itemsize)


def _narrowest(node: Node) -> float:
    """The bytes of a product's smaller side. A table of a few rows, as of token types, counts as thin."""
    ports = (x for x in (*operands(node), *outputs(node)) if not weights_behind(x) and val(x).ndim)
    smallest = min((_bytes(x) for x in ports if val(x).is_floating_point()), default=0.0)
    rows = int(val(node.args[0]).shape[0]) if packet(node) is aten.embedding else _FEW_ROWS
    return smallest * min(1.0, rows / _FEW_ROWS)


def _is_in_order(layout: Layout) -> bool:
    return layout is PARTIAL or isinstance(layout, Rows)


def _is_scattered(layout: Layout) -> bool:
    return layout is not WHOLE and not overlaps(layout)


class _Problem:
    def __init__(self, proposals: Proposals, too_few: Collection[str]) -> None:
        self._proposals, self._too_few, self._ranks = proposals, too_few, proposals.ranks
        self._costs: list[float] = []
        self._binary: list[int] = []
        self._rows: list[tuple[dict[int, float], float]] = []  # coefficients, and the most that their sum is
        self._groups: list[list[int]] = []  # variables of which exactly one is 1
        self._runs = {segment.graph: count for segment, count in proposals.runs.items()}
        products = [node for node in proposals.calls if matrices(node)]
        self._typical = statistics.median([n for n in map(_narrowest, products) if n] or [1.0])
        # Half the charge for a whole matrix is for storing it, and half for computing with it.
        self._storing: dict[Junction, float] = defaultdict(float)
        for node in products:
            for index in matrices(node):
                self._storing[self._stored(operands(node)[index])] += (
                    self._charge(node) * self._runs[node.graph]
                )

        self._made: dict[Node, Indicator] = {}
        self._wanted: dict[Node, list[Indicator]] = defaultdict(list)
        self._junctions = {junction: self._add_junction(junction) for junction in proposals.junctions}
        self._calls = {node: self._add_call(node) for node in proposals.calls}
        for value, wishes in self._wanted.items():
            self._add_conversions(value, wishes)

    def solve(self) -> Choice:
        from scipy.optimize import Bounds, LinearConstraint, milp  # Only tensor parallelism waits for it.
        from scipy.sparse import coo_array

        rows = [*self._rows, *((dict.fromkeys(group, 1.0), 1.0) for group in self._groups)]
        entries = [(value, i, column) for i, (row, _) in enumerate(rows) for column, value in row.items()]
        values, *where = zip(*entries, strict=True)
        matrix = coo_array((values, np.array(where, dtype=np.int32)), shape=(len(rows), len(self._costs)))
        lower = [-np.inf] * len(self._rows) + [1.0] * len(self._groups)
        solution = milp(
            np.array(self._costs) / self._typical * 1000,
            integrality=self._binary,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(matrix.tocsr(), lower, [most for _, most in rows]),
            options={"mip_rel_gap": 1e-7},
        )
        assert solution.success, solution.message

        def picked(options: Mapping[Any, int]) -> Any:
            return max(options, key=lambda option: solution.x[options[option]])

        return Choice(
            {node: picked(options) for node, options in self._calls.items()},
            {junction: picked(options) for junction, options in self._junctions.items()},
        )

    def _variable(self, cost: float, binary: bool = False) -> int:
        self._costs.append(cost)
        self._binary.append(binary)
        return len(self._costs) - 1

    def _one_of(self, costs: Mapping[Any, float]) -> dict[Any, int]:
        variables = {option: self._variable(cost, binary=True) for option, cost in costs.items()}
        self._groups.append(list(variables.values()))
        return variables

    def _is_allowed(self, value: Node, layout: Layout) -> bool:
        return not isinstance(layout, Rows) or str(tokens_of(value, layout)) not in self._too_few

    def _add_junction(self, junction: Junction) -> dict[Layout, int]:
        size = max(map(_bytes, junction.readers), default=0.0)

        def cost(layout: Layout) -> float:
            # A norm can work on rows where they lie. Any other part it would have to gather.
            kept = _KEPT * junction.values * (share(layout, self._ranks) if isinstance(layout, Rows) else 1)
            held = size * _HELD * (junction.values + len(junction.parameters)) + self._storing[junction]
            return size * kept + held * share(layout, self._ranks)

        options = [x for x in junction.options if all(self._is_allowed(r, x) for r in junction.readers)]
        variables = self._one_of({layout: cost(layout) for layout in options})
        indicator = {layout: [variable] for layout, variable in variables.items()}
        self._made.update(dict.fromkeys(junction.readers, indicator))
        for segment, index in junction.feeders:
            self._wanted[segment.outputs[index]].append(indicator)
        return variables

    def _stored(self, matrix: Node) -> Junction:
        return self._proposals.junction_of[weights_behind(matrix)[0]]

    def _charge(self, node: Node) -> float:
        """It falls off quickly for thin matrices, so that a few KV heads are copied and not gathered."""
        narrowest = _narrowest(node)
        weight = _PINNED if pins.demands(node) else min(1.0, narrowest / self._typical)
        return _WHOLE_MATRIX / 2 * narrowest * weight

    def _add_call(self, node: Node) -> dict[Strategy, int]:
        ports = [*operands(node), *outputs(node)]
        sizes = [_bytes(x) for x in outputs(node)]
        # Nothing is gained by computing with a part of a matrix that is kept whole.
        charged = [i for i in matrices(node) if self._stored(ports[i]).options != [WHOLE]]
        charge = self._charge(node) if charged else 0.0

        def cost(strategy: Strategy) -> float:
            held = sum(n * share(x, self._ranks) for n, x in zip(sizes, strategy.outputs, strict=True))
            parts = (strategy.inputs[i] for i in charged)
            whole = sum(share(x, self._ranks) if isinstance(x, Split) else 1 for x in parts)
            return (held * _HELD + whole * charge) * self._runs[node.graph]

        options = [
            s for s in self._proposals.strategies[node] if all(map(self._is_allowed, ports, s.layouts))
        ]
        variables = self._one_of({strategy: cost(strategy) for strategy in options})
        for index, port in enumerate(ports):
            indicator = defaultdict(list)
            for strategy, variable in variables.items():
                indicator[strategy.layouts[index]].append(variable)
            if index < len(operands(node)):
                self._wanted[port].append(dict(indicator))
            else:
                self._made[port] = dict(indicator)
        return variables

    def _add_conversions(self, value: Node, wishes: list[Indicator]) -> None:
        """A conversion is paid for once, however many readers need it."""
        made, runs = self._made[value], self._runs[value.graph]
        moved = (_bytes(value) + _LATENCY * self._typical) * runs
        if weights_behind(value):  # Gathering a matrix undoes what splitting it gained.
            moved += self._storing[self._stored(value)]
        if all(user.target is leave for user in value.users):
            moved /= 2  # It needs no collective in backward.
        # Weights are split for training, which may not be what the example does: it may return the logits.
        is_excused = not self._proposals.stored and any(user.target is leave for user in value.users)
        for layout, producers in made.items():
            if layout is not WHOLE and not (is_excused and isinstance(layout, Split)):
                cost = moved * (1 + _REORDERED * isinstance(layout, Split))
                self._pay(cost, ((producers, wish.get(layout, [])) for wish in wishes))
        if PARTIAL in made:
            # To rows it is a reduce-scatter. To a split it is reordered too, and to a whole also gathered.
            for cost, spares in ((_REORDERED, _is_in_order), (1 - _REORDERED, _is_scattered)):
                spared = ([v for x in wish if spares(x) for v in wish[x]] for wish in wishes)
                self._pay(cost * moved, ((made[PARTIAL], variables) for variables in spared))
        for layout in dict.fromkeys(x for wish in wishes for x in wish if x is not WHOLE):
            given = made.get(layout, []) + (made.get(PARTIAL, []) if layout is not PARTIAL else [])
            local = (_LOCAL * self._typical + _HELD * _bytes(value)) * runs
            self._pay(local, ((wish[layout], given) for wish in wishes if layout in wish))

    def _pay(self, cost: float, cases: Iterable[tuple[list[int], list[int]]]) -> None:
        """Charges `cost` if, in any case, one of the first variables is 1 and none of the second is."""
        paid = self._variable(cost)
        for when, unless in cases:
            row: dict[int, float] = defaultdict(float, {paid: -1.0})
            for sign, variables in ((1.0, when), (-1.0, unless)):
                for variable in variables:
                    row[variable] += sign
            self._rows.append((row, 0.0))
