"""Rewrites a trace to run on the tokens that its loss needs, which the host lists before each call."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext
from torch.fx.node import map_arg

from parcomp.ir.graph import (
    added_since,
    ancestors,
    arguments,
    aten,
    call,
    is_foreign,
    newest,
    packet,
    prune,
    set_origin,
    shape,
    val,
)
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Kind, Source, Trace
from parcomp.ir.sizes import Dimension, size
from parcomp.passes.fuse import with_fused_attention
from parcomp.passes.packable import Grid, packable
from parcomp.passes.rowwise import TOLD_A_SHAPE, dims, restate_shape

# Sizes for the passes to assume things of. They are round, as those of large calls are.
_HINTS = {"tokens": 3072, "targets": 2560}


class Form(NamedTuple):
    """One way to run a trace. It takes, after the call's own tensors, those of `Listing` that it reads."""

    packs: bool  # whether all layers run on one row of the tokens that are needed
    masks: bool  # whether attention has a mask
    picks: bool  # whether the head runs on the labelled tokens alone


class Listing(NamedTuple):
    """What the host works out from a call's labels and mask."""

    kept: Any  # int64[tokens]: indices into the flattened batch
    mask: Any  # as `kernels.attention_mask` gives it
    picked: Any  # int64[targets]: indices into the rows that reach the head
    picked_labels: Any  # int64[targets]


@dataclass(frozen=True, eq=False)
class Packing:
    """A trace with one fused loss and at most one mask, whose arguments follow from the inputs alone."""

    trace: Trace
    loss: Node
    attentions: tuple[Node, ...]
    masks: tuple[Node, ...]  # equal to each other
    inputs: int  # how many tensors a call has

    @classmethod
    def of(cls, trace: Trace, inputs: int) -> "Packing | None":
        if len(trace.graph.find_nodes(op="call_function", target=ops.linear_cross_entropy.default)) != 1:
            return None
        trace = with_fused_attention(trace)
        losses, attentions, masks = (
            tuple(trace.graph.find_nodes(op="call_function", target=op.default))
            for op in (ops.linear_cross_entropy, ops.attention, ops.attention_mask)
        )
        found = cls(trace, losses[0], attentions, masks, inputs)
        if not all(map(_runs_on_host, ancestors(x for mask in masks for x in mask.all_input_nodes))):
            return None
        if not all(map(_runs_on_host, ancestors([found.labels]))):
            return None
        is_attended = all(packet(user) is ops.attention for mask in masks for user in mask.users)
        return found if is_attended and _are_equal(masks) else None

    @property
    def labels(self) -> Any:
        return arguments(self.loss)["labels"]

    @functools.cached_property
    def grid(self) -> Any:
        return Grid.of(self.attentions[0]) if self.attentions else None

    @functools.cached_property
    def region(self) -> frozenset[Node]:
        """The calls that run on packed tokens. There are none unless all of attention is among them."""
        masked = {arguments(node)["mask"] is not None for node in self.attentions}
        if len(masked) != 1 or self.grid is None:
            return frozenset()
        found = packable(self.trace.graph, self.loss, self.grid) - ancestors([self.labels, *self.masks])
        return frozenset(found if found.issuperset(self.attentions) else ())

    @functools.cached_property
    def _sizes(self) -> dict[str, Any]:
        made = StatelessSymbolicContext([DimDynamic.DYNAMIC] * len(_HINTS))  # type: ignore[var-annotated]
        example = torch.empty(tuple(_HINTS.values()), dtype=torch.bool, device="cpu")
        fake = self.trace.symbols.mode.from_tensor(example, static_shapes=False, symbolic_context=made)
        return dict(zip(_HINTS, fake.shape, strict=True))

    def rewritten(self, form: Form) -> Trace:
        """The trace in this form. The original stays as it is."""
        return _Rewriter(self, form, **self._sizes).run()


def _runs_on_host(node: Node) -> bool:
    if node.op == "placeholder":
        return node.meta["source"].kind in (Kind.INPUT, Kind.CONSTANT) and not node.meta["needs_grad"]
    return not is_random(node) and not is_foreign(node) and getattr(node.target, "namespace", "") != "parcomp"


def _are_equal(values: tuple[Node, ...]) -> bool:
    """Whether all are computed alike. Operands are spelled as numbers, so no text grows with the depth."""
    numbers: dict[Node, str] = {}
    known: dict[str, str] = {}
    for node in sorted(ancestors(values)):
        operands = map_arg((node.args, node.kwargs), numbers.__getitem__)
        spelled = node.name if node.op == "placeholder" else repr((node.target, operands))
        numbers[node] = known.setdefault(spelled, f"%{len(known)}")
    return len({numbers[x] for x in values}) < 2


class _Rewriter:
    def __init__(self, packing: Packing, form: Form, tokens: Any, targets: Any) -> None:
        self._packing, self._form, self._tokens, self._targets = packing, form, tokens, targets
        self._region = packing.region if form.packs else frozenset()
        self._grid = packing.grid
        self._graph = Graph()
        self._copies: dict[Node, Any] = {}
        self._gathered: dict[Node, Node] = {}
        self._types: dict[object, torch.Tensor] = {}
        self._given = self._declare()

    def run(self) -> Trace:
        packing, trace, form = self._packing, self._packing.trace, self._form
        for node in trace.graph.nodes:
            last = newest(self._graph)
            if node in packing.masks:
                self._copies[node] = self._given.mask
                continue
            if node is packing.loss and form.picks:
                made = self._pick(node)
            elif node in self._region:
                made = self._pack(node)
            else:
                made = self._graph.node_copy(node, self._copies.__getitem__)
            self._copies[node] = made
            for added in added_since(self._graph, last):  # It belongs to the layer of its first reader.
                set_origin(added, node.meta)
        prune(self._graph)
        varying = (
            ("tokens", self._tokens, "kept", form.packs),
            ("targets", self._targets, "picked", form.picks),
        )
        more = tuple(
            Dimension(name, n.node.expr, n, packing.inputs + Listing._fields.index(field), 0)
            for name, n, field, is_used in varying
            if is_used
        )
        symbols = replace(trace.symbols, dimensions=trace.symbols.dimensions + more)
        return Trace(self._graph, symbols, trace.updated)

    def _declare(self) -> Listing:
        packing, form = self._packing, self._form
        rows, length = (1, self._tokens) if form.packs or not form.masks else val(packing.masks[0]).shape
        types = Listing(
            ((self._tokens,), torch.int64, form.packs),
            ((rows, 3, length), torch.int32, form.masks),
            *[((self._targets,), torch.int64, form.picks)] * 2,
        )
        declared: list[Node | None] = []
        for index, (name, (sizes, dtype, is_used)) in enumerate(types._asdict().items()):
            declared.append(node := self._graph.placeholder(name) if is_used else None)
            if node is not None:
                source = Source(Kind.INPUT, name, packing.inputs + index)
                node.meta.update(val=self._blank(sizes, dtype), needs_grad=False, source=source)
        return Listing(*declared)

    def _blank(self, sizes: Any, dtype: torch.dtype) -> torch.Tensor:
        with self._packing.trace.symbols.mode:
            return torch.empty(sizes, dtype=dtype, device="cpu")

    def _packed_type(self, value: Any) -> Any:
        """Working each type out again from its operator would be most of this pass's time."""
        if not isinstance(value, torch.Tensor):
            return type(value)(map(self._packed_type, value))
        key = dims(value), value.dtype
        if key not in self._types:
            axes = self._grid.axes(value)
            changed = {axes.batch: 1, axes.seq: self._tokens} if axes else {}
            self._types[key] = self._blank([changed.get(i, n) for i, n in enumerate(key[0])], value.dtype)
        return self._types[key]

    def _pack(self, node: Node) -> Node:
        def operand(x: Node) -> Any:
            return self._given.mask if x in self._packing.masks else self._operand(x)

        made = self._graph.node_copy(node, operand)
        made.meta["val"] = self._packed_type(val(node))
        if packet(node) is ops.attention:
            made.update_arg(3, self._given.mask)
        elif packet(node) in TOLD_A_SHAPE:
            restate_shape(made)
        return made

    def _operand(self, x: Node) -> Any:
        """A value with its tokens packed, if it has any."""
        if x in self._region or not self._region or (axes := self._grid.axes(val(x))) is None:
            return self._copies[x]
        if x not in self._gathered:
            graph, whole, (batch, seq, is_flat) = self._graph, self._copies[x], axes
            if not is_flat:
                # Each token then has an element of its own, and no gradient is added up by atomics.
                rows = shape(self._packing.attentions[0].args[0])[0]
                if batch is None:
                    sizes = shape(whole)
                    whole = call(graph, aten.unsqueeze.default, whole, seq)
                    whole = call(graph, aten.expand.default, whole, [*sizes[:seq], rows, *sizes[seq:]])
                elif batch != seq - 1:
                    order = [dim for dim in range(val(x).ndim) if dim != batch]
                    order.insert(order.index(seq), batch)
                    whole = call(graph, aten.permute.default, whole, order)
                seq -= batch is not None and batch < seq
                sizes = list(val(whole).shape)
                sizes[seq : seq + 2] = [sizes[seq] * sizes[seq + 1]]
                whole = call(graph, aten.reshape.default, whole, list(map(size, sizes)))
            part = call(graph, aten.index_select.default, whole, seq, self._given.kept)
            wanted = [size(n) for n in self._packed_type(val(x)).shape]
            is_ready = len(wanted) == val(part).ndim
            self._gathered[x] = part if is_ready else call(graph, aten.reshape.default, part, wanted)
        return self._gathered[x]

    def _pick(self, loss: Node) -> Node:
        graph, x = self._graph, self._operand(loss.all_input_nodes[0])
        *rows, width = val(x).shape
        flat = call(graph, aten.reshape.default, x, [size(math.prod(rows)), size(width)])
        picked = call(graph, aten.index_select.default, flat, 0, self._given.picked)
        weights = map_arg(loss.args[1:3], self._copies.__getitem__)
        made = call(graph, loss.target, picked, *weights, self._given.picked_labels, *loss.args[4:])
        made.meta = loss.meta | made.meta
        return made
