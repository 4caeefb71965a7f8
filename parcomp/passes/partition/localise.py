"""Rewrites a segment as one rank runs it, with an exchange wherever a value's layout is not its reader's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from parcomp.errors import PlanError
from parcomp.ir import exchanges
from parcomp.ir.graph import (
    added_since,
    call,
    inherit,
    is_foreign,
    is_item,
    item,
    newest,
    operands,
    outputs,
    prune,
    shape,
    val,
)
from parcomp.ir.layout import PARTIAL, WHOLE, Layout, Rows, local_shape, overlaps
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Segment
from parcomp.ir.sizes import same, size
from parcomp.passes.partition.strategy import Local, Rule, Strategy
from parcomp.runtime.cuts import Cut, Split
from parcomp.torch_private import enable_python_dispatcher


def localise(
    segment: Segment,
    chosen: Mapping[Node, tuple[Strategy, Rule | None]],
    arriving: Mapping[Node, Layout],
    leaving: list[Layout],
    rank: int,
    ranks: int,
) -> Segment:
    """`arriving` has the layouts of the placeholders, and `leaving` those of the outputs."""
    rewriter = _Rewriter(rank, ranks)
    for node in (node for node in segment.graph.nodes if node in chosen):
        for x, layout in zip(operands(node), chosen[node][0].inputs, strict=True):
            rewriter.wanted[x].add(layout)
    for x, layout in zip(segment.outputs, leaving, strict=True):
        rewriter.wanted[x].add(layout)

    for node in segment.graph.nodes:
        if node.op == "placeholder":
            rewriter.declare(node, arriving[node])
        elif node.op == "call_function" and not is_item(node):
            rewriter.operate(node, *chosen[node])
    results = [rewriter.read(x, layout) for x, layout in zip(segment.outputs, leaving, strict=True)]
    rewriter.graph.output(results)
    rewriter.record_layouts()
    prune(rewriter.graph)
    inputs = tuple(rewriter.read(x, arriving[x]) for x in segment.inputs)
    return replace(segment, graph=rewriter.graph, inputs=inputs, outputs=tuple(results))


class _Rewriter:
    def __init__(self, rank: int, ranks: int) -> None:
        self.graph, self._rank, self._ranks = Graph(), rank, ranks
        self.wanted: dict[Node, set[Layout]] = defaultdict(set)
        self._versions: dict[Node, dict[Layout, Node]] = {}  # the first is the one that is computed

    def declare(self, old: Node, layout: Layout) -> None:
        new = self.graph.node_copy(old)
        with enable_python_dispatcher():
            new.meta["val"] = val(old).new_empty(self._shape(old, layout))
        self._versions[old] = {layout: new}

    def operate(self, old: Node, strategy: Strategy, rule: Rule | None) -> None:
        if old.target is exchanges.leave:
            self._versions[old] = {WHOLE: self._leave(old.all_input_nodes[0])}
            return
        # Another library's backward may not be linear, so it is given a whole gradient and not an addend.
        is_guarded = rule is None and old.meta["needs_grad"] and is_foreign(old)
        given = [self.read(x, layout) for x, layout in zip(operands(old), strategy.inputs, strict=True)]
        remaining = iter(self._across(exchanges.leave, x) if is_guarded else x for x in given)
        args, kwargs = map_arg((old.args, old.kwargs), lambda _: next(remaining))
        assert isinstance(args, tuple) and isinstance(kwargs, dict)

        last = newest(self.graph)
        if rule is None:
            new = self.graph.call_function(old.target, args, kwargs)  # type: ignore[arg-type]
            new.meta.update(old.meta)
        else:
            new = rule.build(Local(self.graph, old, strategy, self._rank, self._ranks, args, kwargs))
        for (result, index), layout in zip(outputs(old).items(), strategy.outputs, strict=True):
            made = new if result is old else item(self.graph, new, index)
            if not same(val(made).shape, self._shape(result, layout)):
                raise PlanError(
                    f"the sharding rule for {old.target} does not hold: a rank's part of its result has "
                    f"shape {shape(made)}, and the rule says {list(self._shape(result, layout))}."
                )
            self._versions[result] = {layout: self._across(exchanges.enter, made) if is_guarded else made}
        for added in added_since(self.graph, last):
            inherit(added, old)
            if is_random(old) and any(layout is not WHOLE for layout in strategy.outputs):
                added.meta["own_seed"] = True

    def read(self, value: Node, layout: Layout) -> Node:
        versions = self._versions[value]
        if layout not in versions:
            versions[layout] = self._convert(value, layout)
            inherit(versions[layout], value)
        return versions[layout]

    def record_layouts(self) -> None:
        for versions in self._versions.values():
            for layout, node in versions.items():
                node.meta.setdefault("layout", layout)

    def _convert(self, value: Node, layout: Layout) -> Node:
        source, made = next(iter(self._versions[value].items()))
        if layout is WHOLE and source is PARTIAL:
            return call(self.graph, ops.all_reduce.default, made)
        if layout is WHOLE:
            return call(self.graph, ops.all_gather.default, *self._gathering(value))
        if layout is PARTIAL:
            return call(self.graph, ops.once.default, self.read(value, WHOLE))
        scatters = source is PARTIAL and self.wanted[value] <= {layout, PARTIAL} and not overlaps(layout)
        op, whole = (ops.reduce_scatter, made) if scatters else (ops.own_part, self.read(value, WHOLE))
        return call(self.graph, op.default, whole, [*map(size, self._shape(value, layout))], *_place(layout))

    def _gathering(self, value: Node) -> tuple[Node, list[object], int, list[list[int]]]:
        """The arguments of a gather. Of a range that several ranks hold, the first sends its copy."""
        layout, made = next(iter(self._versions[value].items()))
        if isinstance(layout, Split) and layout.cut.overlaps:
            held, layout = layout.cut.mask, Split(layout.dim, layout.cut.exclusive())
            sent = [
                Cut.of(first[own][None]).parts[0] for first, own in zip(layout.cut.mask, held, strict=True)
            ]
            wanted = [*map(size, self._shape(value, layout))]
            made = call(
                self.graph, ops.own_part.default, made, wanted, layout.dim, [[*chain(*x)] for x in sent]
            )
        return made, shape(value), *_place(layout)

    def _leave(self, value: Node) -> Node:
        source, made = next(iter(self._versions[value].items()))
        if source is WHOLE or not value.meta["needs_grad"] or WHOLE in self._versions[value]:
            return self._across(exchanges.leave, self.read(value, WHOLE))
        if source is PARTIAL:
            return call(self.graph, exchanges.leave_summed, made)
        return call(self.graph, exchanges.leave_gathered, *self._gathering(value))

    def _across(self, edge: object, value: Node) -> Node:
        return call(self.graph, edge, value) if value.meta["needs_grad"] else value

    def _shape(self, value: Node, layout: Layout) -> tuple[int, ...]:
        return local_shape(val(value).shape, layout, self._rank, self._ranks)


def _place(layout: Layout) -> tuple[int, list[list[int]]]:
    """A layout as the `dim` and `parts` of an exchange."""
    if isinstance(layout, Rows):
        return layout.dims - 1, []
    assert isinstance(layout, Split)
    return layout.dim, [[*chain(*ranges)] for ranges in layout.cut.parts]
