"""The call that `compile` traces to learn how a model uses its weights: the user's, or one that it makes."""

import contextlib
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
# A trace does not depend on these.
_UNSPLIT: dict[str, Any] = {
    "cp": 1,
    "ep": 1,
    "pp": 1,
    "microbatches": "auto",
    "interleave": 1,
    "shard": "auto",
    "global_tokens": None,
}
_NEEDS_A_CALL = {
    "tp": "splits weights by how a call uses them",
    "cp": "splits the sequence of a call",
    "pp": "cuts a call into stages",
    "ep": "finds experts by how a call uses them",
}


class Example(NamedTuple):
    call: Call
    trace: Trace
    returned: Returned
    is_split: bool  # whether the trace was prepared for tensor parallelism
    stretches: tuple[bool, bool] = (True, True)  # whether the call can take another batch, and length


def trace_example(
    model: nn.Module, given: Arguments | None, asked: Plan, machine: Machine, device: torch.device
) -> Example | None:
    """Plain sharding can do without one, so only a plan that splits calls, or has sizes, tries a guess."""
    # A degree that the machine rules out is refused after the trace, so that those named instead work.
    tp = asked.tp if asked.tp in machine.tp_degrees else 1
    plan = machine.resolve(replace(asked, tp=tp, **_UNSPLIT))
    widest = max(machine.tp_degrees) if asked.tp == "auto" else settled(tp)
    longest = machine.world if asked.cp == "auto" else min(asked.cp, machine.world)

    def trace(arguments: Arguments) -> Example:
        args, kwargs = ((), arguments) if isinstance(arguments, Mapping) else (arguments, {})
        call = Call.of(inspect.signature(model.forward), args, kwargs)
        check_limits(call, plan)
        return Example(call, *trace_call(model, call, plan, device), is_split=tp != 1)

    if given is not None:
        return _stretched(model, trace(given), asked, plan, device)
    # Enough for sequence parallelism, so that real calls can reuse the trace.
    length = max(8, 2 * widest * (longest if widest > 1 else 1))
    sizes = min(plan.batch or 2, 2), min(plan.seq_len or length, length)
    known, cause = huggingface.example(model, *sizes), "parcomp knows no call of this model"
    is_used = {
        "tp": widest > 1,
        "cp": longest > 1,
        "pp": asked.pp != 1,
        "ep": asked.ep != 1 and machine.world > 1,
    }
    splitting = [axis for axis in _NEEDS_A_CALL if is_used[axis]]
    if (splitting or declares_sizes(asked)) and (guess := huggingface.guessed_example(model, *sizes)):
        try:
            return _stretched(model, trace(guess), asked, plan, device)
        except TraceError as error:
            cause = f"the call that parcomp guessed failed ({error})"
    if known is None and splitting:
        axis = splitting[0]
        raise PlanError(
            f"{axis}={getattr(asked, axis)!r} {_NEEDS_A_CALL[axis]}, and {cause}. "
            f"Pass compile an example=, or use {axis}=1."
        )
    return None if known is None else trace(known)


def declares_sizes(plan: Plan) -> bool:
    return plan.seq_len is not None and (plan.batch is not None or plan.global_tokens is not None)


def resized(example: Example, batch: int | None, length: int | None) -> Call:
    """The example's call at another batch and length, where those are given. Its tensors have no values."""
    call, symbols = example.call, example.trace.symbols
    if call.main is None:
        return call
    old, shapes = call.shapes[call.main], [list(shape) for shape in call.shapes]
    asked = zip((batch, length), old, example.stretches, strict=False)
    new = {dim: n if n and stretches else was for dim, (n, was, stretches) in enumerate(asked)}
    main = {d.dim: d.value.node.expr for d in symbols.dimensions if d.input == call.main and d.dim in new}
    main = {dim: expr for dim, expr in main.items() if expr.free_symbols}
    sizes = {symbol: shapes[d.input][d.dim] for symbol, d in symbols.free().items()}
    sizes |= symbols.solve({expr: new[dim] for dim, expr in main.items()})
    for d in symbols.dimensions:
        shapes[d.input][d.dim] = int(d.value.node.expr.xreplace(sizes))
    # The trace says nothing of what follows a size that it fixed, so equal sizes are taken to.
    for dim in (dim for dim in new if dim not in main):
        for shape, was in zip(shapes, call.shapes, strict=True):
            places = range(min(1, len(was))) if dim == 0 else range(len(was) > 1, len(was))
            for place in (place for place in places if was[place] == old[dim]):
                shape[place] = new[dim]
    tensors = (
        torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
        for shape, x in zip(shapes, call.tensors, strict=True)
    )
    return replace(call, leaves=[next(tensors) if isinstance(x, torch.Tensor) else x for x in call.leaves])


def fitted(model: nn.Module, example: Example, call: Call, plan: Plan, device: torch.device) -> Example:
    """The example if its trace holds for this call, and else a trace of the call."""
    if example.trace.symbols.domain(example.call.shapes).holds(call.shapes):
        return example
    try:
        return Example(call, *trace_call(model, call, plan, device), plan.tp != 1, example.stretches)
    except TraceError as error:
        raise PlanError(
            f"batch={plan.batch} and seq_len={plan.seq_len} make the example's shapes "
            f"{', '.join(str(list(x)) for x in call.shapes)}, which the model does not take. Declare the "
            f"sizes of a real call, or none. ({error})"
        ) from error


def _stretched(model: nn.Module, example: Example, asked: Plan, plan: Plan, device: torch.device) -> Example:
    """A declared size that the model cannot be traced at is a limit, and planning keeps the example's."""
    batch = asked.batch or (2 if asked.global_tokens else None)
    for stretches in ((True, True), (True, False), (False, True)):
        tried = example._replace(stretches=stretches)
        with contextlib.suppress(PlanError):
            # A call of one row may have a trace of its own, which is made only if it comes to that.
            call = resized(tried, batch if batch != 1 else None, asked.seq_len)
            return fitted(model, tried, call, plan, device)
    return example._replace(stretches=(False, False))
