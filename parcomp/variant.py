"""Compiles one call signature of a model, from its trace to the programs that can run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from parcomp.executables import Executables
from parcomp.ir.graph import results
from parcomp.ir.program import Source, Trace
from parcomp.ir.sizes import Domain
from parcomp.passes.labels import Counter, label_counter
from parcomp.placement.stages import Pieces
from parcomp.plan import Plan
from parcomp.plan.fields import AXES
from parcomp.shortcuts import Shortcuts
from parcomp.staged_executables import StagedExecutables
from parcomp.target import Target
from parcomp.trace.signature import Call, Returned
from parcomp.tracing import compiling


@dataclass(frozen=True)
class Variant:
    """One call signature, over the sizes in its `domain`."""

    executables: Executables
    sources: tuple[Source, ...]
    constants: Mapping[Source, torch.Tensor]
    domain: Domain
    returned: Returned
    built: tuple[bool, ...]  # for each tensor that the model returns
    count_labels: Counter | None
    shortcuts: Shortcuts | None = None


def title(model: nn.Module, call: Call, plan: Plan) -> str:
    """What generated code says that it is for."""
    shown = (
        "shard",
        *(x for x in AXES if getattr(plan, x) != 1),
        "precision",
        "recompute",
        "kernels",
    )
    choices = ", ".join(f"{field}={getattr(plan, field)}" for field in shown)
    return f"{type(model).__name__}({', '.join(dict.fromkeys(call.tensor_names))}) with {choices}"


def build_variant(
    model: nn.Module,
    call: Call,
    trace: Trace,
    returned: Returned,
    target: Target,
    balanced: Pieces | None = None,
) -> Variant:
    build = partial(_build, model, call, returned=returned, target=target)
    variant = build(trace, balanced=balanced)
    return replace(variant, shortcuts=Shortcuts.of(trace, len(call.tensors), target, build))


def _build(
    model: nn.Module,
    call: Call,
    trace: Trace,
    returned: Returned,
    target: Target,
    balanced: Pieces | None = None,
) -> Variant:
    device, name = target.world.device, title(model, call, target.plan)
    with compiling(device):
        if target.plan.pp == 1:
            executables = Executables(trace, target, name)
        else:
            executables = StagedExecutables(trace, target, name, balanced)
        sources = executables.sources
        constants = {s: s.constant.to(device) for s in sources if s.constant is not None}
    outputs, domain = results(trace.graph), trace.symbols.domain(call.shapes)
    return Variant(
        executables=executables,
        sources=sources,
        constants=constants,
        domain=domain if target.plan.cp == 1 else domain.with_tokens(),
        returned=returned,
        built=tuple(x is not None for x in outputs[: len(outputs) - len(trace.updated)]),
        count_labels=label_counter(trace),
    )
