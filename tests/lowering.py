"""Takes a model through the compiler without running it or needing a process group."""

import inspect

import torch

from parcomp import Plan, pipeline
from parcomp.codegen.module import emit
from parcomp.plan import resolve
from parcomp.trace.signature import Call
from parcomp.tracing import compiling, trace_call

TOKENS = {"input_ids": torch.zeros(2, 8, dtype=torch.long), "labels": torch.zeros(2, 8, dtype=torch.long)}


def lower(model, *args, informed=True, rank=0, keywords=TOKENS, **plan):
    """The schedule for one of two data ranks. Unless `informed`, storage is arranged without the trace."""
    plan = resolve(Plan(**plan), world=2 * plan.get("tp", 1), on_gpu=False)
    call = Call.of(inspect.signature(model.forward), args, {} if args else keywords)
    trace, _ = trace_call(model, call, plan, torch.device("cpu"))
    with compiling(torch.device("cpu")):
        return pipeline.lower(trace, pipeline.store(model, trace if informed else None, plan, rank), plan)


def source(schedule):
    return emit(schedule, "a test", "cpu")


def layer(schedule):
    return next(step.segment for step in schedule.program.steps if step.layer is not None)


def operators(nodes):
    """The names of the calls that do work: neither views nor the picking of a result."""
    names = (getattr(node.target, "overloadpacket", node.target).__name__ for node in nodes)
    return [name for name in names if name not in ("getitem", "reshape", "split", "split_with_sizes")]
