"""Rewrites a trace as each rank runs it, with an exchange wherever a value is not held as it is read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from parcomp.ir import exchanges
from parcomp.ir.graph import (
    added_since,
    arguments,
    aten,
    call,
    is_foreign,
    newest,
    outputs,
    packet,
    prune,
    set_origin,
    shape,
    val,
)
from parcomp.ir.operators import is_random, ops
from parcomp.ir.program import Kind, Trace
from parcomp.ir.sizes import size
from parcomp.passes.context.choose import wishes
from parcomp.passes.context.tokens import Dim, Tokens, Way
from parcomp.passes.loss import SUM
from parcomp.passes.partition.rules import TYPE_ONLY
from parcomp.passes.rowwise import TOLD_A_SHAPE, dims, restate_shape


def localise(trace: Trace, chosen: Mapping[Node, Way], tokens: Tokens | None, ranks: int) -> Graph:
    """Without `tokens` nothing is chosen, and only the gradients that leave the call need an exchange."""
    rewriter = _Rewriter(trace, tokens, ranks)
    for node, way in chosen.items():
        for x, dim in wishes(node, way):
            rewriter.wanted[x].add(dim)
    for node in trace.graph.find_nodes(op="placeholder"):
        rewriter.versions[node] = {None: rewriter.graph.node_copy(node)}
    for node in trace.graph.find_nodes(op="placeholder"):
        if node.meta["source"].kind is Kind.INPUT:
            rewriter.versions[node] = {None: rewriter.averaged(rewriter.read(node, None))}
    for node in trace.graph.nodes:
        if node.op != "placeholder" and node not in rewriter.versions:
            rewriter.operate(node, chosen.get(node))
    prune(rewriter.graph)
    return rewriter.graph


class _Rewriter:
    def __init__(self, trace: Trace, tokens: Any, ranks: int) -> None:
        self.graph, self._mode, self._tokens, self._ranks = Graph(), trace.symbols.mode, tokens, ranks
        self.wanted: dict[Node, set[Dim]] = defaultdict(set)
        self.versions: dict[Node, dict[Dim, Node]] = {}  # the first is the one that is computed
        self._types: dict[object, torch.Tensor] = {}

    def operate(self, old: Node, way: Way | None) -> None:
        held = dict(zip(outputs(old), way.outputs if way else [None] * len(outputs(old)), strict=True))
        with self._for(old):
            new = self._call(old, way)
            made = {x: new if x is old else self.graph.node_copy(x, lambda _: new) for x in held}
            for x, dim in held.items():
                if dim is not None:
                    made[x].meta["val"] = self._local_type(x, dim)
            if way and packet(old) in TOLD_A_SHAPE:
                restate_shape(new)
            elif way and isinstance(results := val(old), tuple | list):
                types = {index: val(made[x]) for x, index in outputs(old).items()}
                new.meta["val"] = type(results)(types.get(i, x) for i, x in enumerate(val(new)))
            for node in (new, *made.values()) if way and is_random(old) else ():
                node.meta["share_seed"] = True

            for x, dim in held.items():
                if way and packet(old) is ops.linear_cross_entropy:
                    made[x] = call(self.graph, ops.sum_shares.default, made[x])
                # Another library's backward may not be linear, so it is given the true gradient.
                self.versions[x] = {dim: self.averaged(made[x]) if is_foreign(old) and not way else made[x]}
                # Cut where it is made, so that no layer differs from the others by being its first reader.
                for wanted in sorted(self.wanted[x] - {None}) if dim is None else ():  # type: ignore[type-var]
                    self.read(x, wanted)

    def read(self, value: Node, dim: Dim) -> Node:
        versions = self.versions[value]
        if dim not in versions and dim is not None:
            versions[dim] = self._own(self.read(value, None), dim, self._tokens.local_size(value, dim))
        elif dim not in versions:
            held, made = next(iter(versions.items()))
            along = held, size(self._tokens.length), shape(value)[held or 0]
            versions[dim] = call(self.graph, ops.gather_tokens.default, made, *along)
        return versions[dim]

    def averaged(self, value: Node) -> Node:
        if not value.meta["needs_grad"]:
            return value
        return call(self.graph, exchanges.enter_context, value, self._ranks)

    def _call(self, old: Node, way: Way | None) -> Node:
        if packet(old) in TYPE_ONLY:
            return self.graph.node_copy(old, lambda x: next(iter(self.versions[x].values())))
        read = [self.read(x, dim) for x, dim in wishes(old, way)]
        if way and packet(old) is aten.cross_entropy_loss:
            return self._cross_entropy(read[0], read[1], arguments(old))
        if way and packet(old) is ops.linear_cross_entropy:
            dim = way.inputs[0] or 0
            read[-1] = self._own(read[-1], dim, val(read[0]).shape[dim], arguments(old)["ignore_index"])
        remaining = iter(read)
        new = self.graph.node_copy(old, lambda _: next(remaining))
        if way and packet(old) is ops.attention:
            new.target, new.args = ops.spread_attention.default, (*new.args, size(self._tokens.length))
        return new

    def _cross_entropy(self, logits: Node, labels: Node, given: dict[str, Any]) -> Node:
        graph, ignored = self.graph, given["ignore_index"]
        own = logits, self._own(labels, 0, val(logits).shape[0], ignored)
        options = None, SUM, ignored, given["label_smoothing"]
        part = call(graph, aten.cross_entropy_loss.default, *own, *options)
        total = call(graph, ops.sum_shares.default, part)
        if given["reduction"] == SUM:
            return total
        count = call(graph, aten.sum.default, call(graph, aten.ne.Scalar, labels, ignored))
        return call(graph, aten.div.Tensor, total, count)

    def _own(self, whole: Node, dim: int, local_size: Any, fill: int | None = None) -> Node:
        along = dim, size(self._tokens.length), size(local_size)
        return call(self.graph, ops.own_tokens.default, whole, *along, fill)

    def _local_type(self, value: Node, dim: int) -> torch.Tensor:
        """Working each type out again from its operator would be most of this pass's time."""
        whole = val(value)
        if (key := (dims(whole), whole.dtype, dim)) not in self._types:
            sizes = *whole.shape[:dim], self._tokens.local_size(value, dim), *whole.shape[dim + 1 :]
            with self._mode:
                self._types[key] = torch.empty(sizes, dtype=whole.dtype, device="cpu")
        return self._types[key]

    @contextmanager
    def _for(self, old: Node) -> Iterator[None]:
        """What is added for a call belongs to its layer."""
        last = newest(self.graph)
        yield
        for added in added_since(self.graph, last):
            set_origin(added, old.meta)
