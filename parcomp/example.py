"""The call that `compile` traces to learn how a model uses its weights: the user's, or one that it makes."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from parcomp.dispatch import check_limits
from parcomp.errors import PlanError, TraceError
from parcomp.ir.program import Trace
from parcomp.plan import Plan
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import settled
from parcomp.trace import huggingface
from parcomp.trace.signature import Call, Returned
from parcomp.tracing import trace_call

Arguments = tuple[Any, ...] | Mapping[str, Any]


class Example(NamedTuple):
    call: Call
    trace: Trace
    returned: Returned
    is_split: bool  # whether the trace was prepared for tensor parallelism


def trace_example(
    model: nn.Module, given: Arguments | None, asked: Plan, machine: Machine, device: torch.device
) -> Example | None:
    """Plain sharding can do without one, so only tensor parallelism and planning try a guess."""
    # A degree that the machine rules out is refused after the trace, so that those named instead work.
    tp = asked.tp if asked.tp in machine.tp_degrees else 1
    plan = machine.resolve(replace(asked, tp=tp, shard="auto", global_tokens=None))
    widest = max(machine.tp_degrees) if asked.tp == "auto" else settled(tp)

    def trace(arguments: Arguments) -> Example:
        args, kwargs = ((), arguments) if isinstance(arguments, Mapping) else (arguments, {})
        call = Call.of(inspect.signature(model.forward), args, kwargs)
        check_limits(call, plan)
        return Example(call, *trace_call(model, call, plan, device), is_split=tp != 1)

    if given is not None:
        return trace(given)
    length = max(8, 2 * widest)  # enough for sequence parallelism, so that real calls can reuse the trace
    sizes = min(plan.batch or 2, 2), min(plan.seq_len or length, length)
    known, cause = huggingface.example(model, *sizes), "parcomp knows no call of this model"
    if (widest > 1 or declares_sizes(asked)) and (guess := huggingface.guessed_example(model, *sizes)):
        try:
            return trace(guess)
        except TraceError as error:
            cause = f"the call that parcomp guessed failed ({error})"
    if known is None and widest > 1:
        raise PlanError(
            f"tp={asked.tp!r} splits weights by how a call uses them, and {cause}. "
            "Pass compile an example=, or use tp=1."
        )
    return None if known is None else trace(known)


def declares_sizes(plan: Plan) -> bool:
    return plan.seq_len is not None and (plan.batch is not None or plan.global_tokens is not None)


def resized(example: Example, batch: int | None, length: int | None) -> Call:
    """The example's call at another batch and length, where those are given. Its tensors have no values."""
    call = example.call
    if call.main is None:
        return call
    old = call.tensors[call.main].shape
    varying = {(d.input, d.dim) for d in example.trace.symbols.dimensions if d.value.node.expr.free_symbols}

    def size(index: int, dim: int, n: int) -> int:
        if dim == 0:
            return batch if batch and n == old[0] else n
        is_length = len(old) > 1 and n == old[1] and ((index, dim) in varying or old[:2] == shapes[index][:2])
        return length if length and is_length and (dim == 1 or (index, dim) in varying) else n

    shapes = call.shapes
    tensors = (
        torch.empty([size(i, *x) for x in enumerate(t.shape)], dtype=t.dtype, device="meta").requires_grad_(
            t.requires_grad
        )
        for i, t in enumerate(call.tensors)
    )
    return replace(call, leaves=[next(tensors) if isinstance(x, torch.Tensor) else x for x in call.leaves])


def fitted(model: nn.Module, example: Example, call: Call, plan: Plan, device: torch.device) -> Example:
    """The example if its trace holds for this call, and else a trace of the call."""
    if example.trace.symbols.domain(example.call.shapes).holds(call.shapes):
        return example
    try:
        return Example(call, *trace_call(model, call, plan, device), is_split=plan.tp != 1)
    except TraceError as error:
        raise PlanError(
            f"batch={plan.batch} and seq_len={plan.seq_len} make the example's shapes "
            f"{', '.join(str(list(x)) for x in call.shapes)}, which the model does not take. Declare the "
            f"sizes of a real call, or none. ({error})"
        ) from error
