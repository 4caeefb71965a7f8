"""Traces a call, and tells whether the cache served it."""

import inspect
import os
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch

from parcomp import Plan
from parcomp.cache.traces import pricing
from parcomp.ir import digests
from parcomp.ir.program import Trace
from parcomp.plan import resolve
from parcomp.trace.signature import Call, Returned
from parcomp.tracing import trace_call
from tests.training.watching import traces


class Outcome(NamedTuple):
    hit: bool
    text: str  # of the graph, with all that its nodes carry
    trace: Trace
    returned: Returned


def traced(model, *args, precision="fp32", to_run=False, **kwargs):
    args = args if args or kwargs else (torch.zeros(4),)
    call = Call.of(inspect.signature(model.forward), args, kwargs)
    plan = resolve(Plan(precision=precision), world=1, on_gpu=False)
    with traces() as capture, nullcontext() if to_run else pricing():
        trace, returned = trace_call(model, call, plan, torch.device("cpu"))
    lines = [digests.of_trace(trace), trace.graph, trace.symbols.conditions(), returned]
    lines += [sorted((key, repr(x)) for key, x in node.meta.items()) for node in trace.graph.nodes]
    return Outcome(capture.call_count == 0, "\n".join(map(str, lines)), trace, returned)


def switched_off():
    return mock.patch.dict(os.environ, PARCOMP_CACHE_DIR="off")
