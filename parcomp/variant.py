"""Compiles one call signature of a model, from its trace to a loaded program."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import nn

from parcomp import pipeline
from parcomp.codegen.driver import differentiable
from parcomp.codegen.module import emit, load
from parcomp.ir import digests
from parcomp.ir.graph import results
from parcomp.ir.operators import is_random
from parcomp.ir.program import Kind, Program, Source, Trace
from parcomp.ir.schedule import Schedule
from parcomp.ir.sizes import Dimension
from parcomp.passes.labels import Counter, label_counter
from parcomp.passes.silence import silence
from parcomp.plan import Plan
from parcomp.runtime.call import Executable
from parcomp.runtime.mesh import World
from parcomp.runtime.sameness import Shared
from parcomp.runtime.storage import Storage
from parcomp.trace.signature import Call, Returned
from parcomp.tracing import compiling


@dataclass(frozen=True)
class Variant:
    """The program for one call signature, over the sizes for which it `holds`."""

    executable: Executable
    sources: tuple[Source, ...]
    constants: Mapping[Source, torch.Tensor]
    dimensions: tuple[Dimension, ...]
    free: Mapping[sympy.Symbol, Dimension]
    fixed: tuple[tuple[int, int, int], ...]  # (input, dim, size) for every other dimension
    guard: Callable[..., bool]
    returned: Returned
    built: tuple[bool, ...]  # for each tensor that the model returns
    count_labels: Counter | None

    def sizes(self, tensors: Sequence[torch.Tensor]) -> dict[sympy.Symbol, int]:
        return {symbol: tensors[d.input].shape[d.dim] for symbol, d in self.free.items()}

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        varying = (tensors[d.input].shape[d.dim] for d in self.dimensions)
        return all(tensors[i].shape[dim] == n for i, dim, n in self.fixed) and self.guard(*varying)


def settle_storage(model: nn.Module, trace: Trace | None, plan: Plan, world: World) -> Storage:
    with compiling(world.device):
        return pipeline.store(model, trace, plan, world.rank)


def build_variant(
    model: nn.Module,
    call: Call,
    trace: Trace,
    returned: Returned,
    storage: Storage,
    plan: Plan,
    device: torch.device,
) -> Variant:
    with compiling(device):
        schedule = pipeline.lower(trace, storage, plan)
        shown = ("shard", *["tp"] * (plan.tp != 1), "precision", "recompute", "kernels")
        choices = ", ".join(f"{field}={getattr(plan, field)}" for field in shown)
        title = f"{type(model).__name__}({', '.join(dict.fromkeys(call.tensor_names))}) with {choices}"
        executable = _executable(schedule, title, device, _shared(trace, schedule.program))
        sources = tuple(value.source for value in schedule.program.inputs if value.source)
        constants = {s: s.constant.to(device) for s in sources if s.constant is not None}
    varying = {(d.input, d.dim) for d in trace.symbols.dimensions}
    fixed = [
        (i, dim, n)
        for i, t in enumerate(call.tensors)
        for dim, n in enumerate(t.shape)
        if (i, dim) not in varying
    ]
    outputs = results(trace.graph)
    built = tuple(x is not None for x in outputs[: len(outputs) - len(trace.updated)])
    return Variant(
        executable=executable,
        sources=sources,
        constants=constants,
        dimensions=trace.symbols.dimensions,
        free=trace.symbols.free(),
        fixed=tuple(fixed),
        guard=trace.symbols.guard(),
        returned=returned,
        built=built,
        count_labels=label_counter(trace),
    )


def _executable(schedule: Schedule, title: str, device: torch.device, shared: Shared | None) -> Executable:
    program = schedule.program
    source = emit(schedule, title, device.type)
    module = load(source)

    @functools.cache
    def backward(given: frozenset[int]) -> Any:
        partial = silence(program, given)
        if not any(step.segment.zeroed for step in partial.steps):
            return module["backward"]
        return load(emit(replace(schedule, program=partial), title, device.type))["backward"]

    return Executable(
        source,
        module["forward"],
        backward if "backward" in module else None,
        reached_parameters=tuple(
            frozenset(x for x in ends if isinstance(x, str)) for ends in program.reached
        ),
        reached_inputs=tuple(
            frozenset(i for i, x in enumerate(program.inputs) if x in ends) for ends in program.reached
        ),
        differentiable=differentiable(program),
        updated=tuple(program.inputs.index(target) for target, _ in program.updates),
        shared=shared,
        offloads=schedule.offloads,
    )


def _shared(trace: Trace, program: Program) -> Shared | None:
    if program.storage.tp == 1:
        return None
    given = {i: x.source for i, x in enumerate(program.inputs) if x.source and x.source.kind is Kind.INPUT}
    counts = collections.Counter(source.name for source in given.values())
    return Shared(
        trace=digests.of_trace(trace),
        exchanges=digests.of_exchanges(program),
        arguments={i: x.name + f" (tensor {x.index})" * (counts[x.name] > 1) for i, x in given.items()},
        draws=any(is_random(node) for segment in program.segments for node in segment.forward),
    )
