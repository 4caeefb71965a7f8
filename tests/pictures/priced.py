"""Takes a model through the compiler and the cost model, and keeps what the pictures need."""

import inspect

import torch
from torch import nn

from parcomp import Plan, pipeline
from parcomp.codegen.module import emit
from parcomp.cost.job import Job
from parcomp.cost.price import price
from parcomp.passes.place import Changes
from parcomp.pictures import Stages
from parcomp.plan import resolve
from parcomp.plan.cluster import cluster_of
from parcomp.trace.signature import Call
from parcomp.tracing import compiling, trace_call

CPU = torch.device("cpu")

# Each name, and how a picture spells it. A module's name can hold no dot.
AWKWARD = {
    '"]; x -> y [label="': '"]; x -> y [label="',
    "</script><script>window['ran'] = 1</script>": "</script><script>window['ran'] = 1</script>",
    "<!--<script>": "<!--<script>",
    "<img src=x onerror=alert(1)>&lt;": "<img src=x onerror=alert(1)>&lt;",
    "back\\N\\": "back\\N\\",
    "two\nlines\r\0": "two\\nlines\\r\\x00",
    "{a|b} ${data} $script": "{a|b} ${data} $script",
    "é\u2028\u202e\ud800": "é\\u2028\\u202e\\ud800",
}


class Layer(nn.ModuleDict):
    def forward(self, x):
        for linear in self.values():
            x = linear(x).tanh()
        return x


class Awkward(nn.Module):
    """Both its layers and the modules in them have awkward names."""

    def __init__(self):
        super().__init__()
        layer = Layer({name: nn.Linear(4, 4, bias=False) for name in AWKWARD})
        self.add_module("".join(AWKWARD), nn.ModuleList([layer]))

    def forward(self, x):
        return getattr(self, "".join(AWKWARD))[0](x)


def priced(model, keywords, offloading=(), **plan):
    """(stages, estimate, source) on two p4d nodes. The steps in `offloading` offload their first input."""
    plan = resolve(Plan(**plan), world=16, on_gpu=False)
    call = Call.of(inspect.signature(model.forward), (), keywords)
    trace, _ = trace_call(model, call, plan, CPU)
    stages, away = Stages(), Changes(offloaded=frozenset({("input", 0, 0)}))
    with compiling(CPU):
        program = pipeline.derive(trace, pipeline.store(model, trace, plan, 0), plan, stages)
        recipe = tuple(away if i in offloading else Changes() for i in range(len(program.steps)))
        schedule = pipeline.finish(program, plan, recipe, stages)
    sizes = {symbol: call.tensors[d.input].shape[d.dim] for symbol, d in trace.symbols.free().items()}
    return stages, price(schedule, Job(plan, cluster_of("p4d"), 16, sizes)), emit(schedule, "a test", "cpu")
