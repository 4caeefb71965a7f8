"""Finds how a model turns a call's inputs into the targets of its loss, so that they can be counted."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from parcomp.ir.graph import ancestors, arguments, aten, evaluate, packet, val
from parcomp.ir.operators import ops
from parcomp.ir.program import Kind, Trace

Counter = Callable[[Sequence[torch.Tensor], Mapping[sympy.Symbol, int], torch.device], torch.Tensor]

_TARGETS = {aten.cross_entropy_loss: "target", aten.nll_loss_nd: "target", ops.linear_cross_entropy: "labels"}


def label_counter(trace: Trace) -> Counter | None:
    """Counts the targets that the first cross-entropy does not ignore, after any shift that the model makes.

    None where there is no such loss whose targets follow from the inputs alone.
    """
    for loss in (node for node in trace.graph.nodes if packet(node) in _TARGETS):
        target, ignored = arguments(loss)[_TARGETS[packet(loss)]], arguments(loss)["ignore_index"]
        nodes = sorted(ancestors([target]))
        sources = {node: node.meta["source"] for node in nodes if node.op == "placeholder"}
        if not val(target).is_floating_point() and all(
            s.kind in (Kind.INPUT, Kind.CONSTANT) for s in sources.values()
        ):
            break
    else:
        return None

    def count(
        tensors: Sequence[torch.Tensor], sizes: Mapping[sympy.Symbol, int], device: torch.device
    ) -> torch.Tensor:
        values: dict[Any, Any] = {
            node: (tensors[source.index] if source.kind is Kind.INPUT else source.constant).to(device)
            for node, source in sources.items()
        }
        evaluate(nodes, values, sizes, device)
        counted: torch.Tensor = values[target].ne(ignored).sum()
        return counted

    return count
