"""The call that `compile` traces to learn how a model uses its weights: the user's, or one that it makes."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from parcomp.dispatch import check_limits
from parcomp.errors import PlanError, TraceError
from parcomp.ir.program import Trace
from parcomp.plan import Plan
from parcomp.trace import huggingface
from parcomp.trace.signature import Call, Returned
from parcomp.tracing import trace_call

Arguments = tuple[Any, ...] | Mapping[str, Any]


class Example(NamedTuple):
    call: Call
    trace: Trace
    returned: Returned


def trace_example(
    model: nn.Module, given: Arguments | None, plan: Plan, device: torch.device
) -> Example | None:
    """Plain sharding can do without one, so only tensor parallelism tries a guess. The plan is resolved."""
    assert isinstance(plan.tp, int)

    def trace(arguments: Arguments) -> Example:
        args, kwargs = ((), arguments) if isinstance(arguments, Mapping) else (arguments, {})
        call = Call.of(inspect.signature(model.forward), args, kwargs)
        check_limits(call, plan)
        return Example(call, *trace_call(model, call, plan, device))

    if given is not None:
        return trace(given)
    length = max(8, 2 * plan.tp)  # enough for sequence parallelism, so that real calls can reuse the trace
    sizes = min(plan.batch or 2, 2), min(plan.seq_len or length, length)
    known, cause = huggingface.example(model, *sizes), "parcomp knows no call of this model"
    if plan.tp > 1 and (guess := huggingface.guessed_example(model, *sizes)):
        try:
            return trace(guess)
        except TraceError as error:
            cause = f"the call that parcomp guessed failed ({error})"
    if known is None and plan.tp > 1:
        raise PlanError(
            f"tp={plan.tp} splits weights by how a call uses them, and {cause}. "
            "Pass compile an example=, or use tp=1."
        )
    return None if known is None else trace(known)
