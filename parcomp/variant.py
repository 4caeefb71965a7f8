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
from parcomp.trace.capture import UNNAMED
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


def _held(model: nn.Module, path: str, traced: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An attribute on the device is read in place, since nothing tells of a write through its `.data`."""
    if path == UNNAMED:
        return traced.to(device)
    own: object = model
    for name in path.split("."):
        own = vars(own).get(name, own._modules.get(name)) if isinstance(own, nn.Module) else None
    if type(own) is not torch.Tensor or own.device != device or own.is_inference():
        return traced.to(device)
    return own if (own.shape, own.dtype) == (traced.shape, traced.dtype) else traced.to(device)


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
        constants = {s: _held(model, s.name, s.constant, device) for s in sources if s.constant is not None}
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
