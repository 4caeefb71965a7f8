"""Takes each run's model through the compiler on meta, once, and simulates it under the run's plan."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published.runs import Run, Shape
from parcomp import Plan, pipeline
from parcomp.cost.job import Job
from parcomp.cost.simulate import simulate
from parcomp.example import trace_example
from parcomp.ir.program import Program, Trace
from parcomp.ir.schedule import Schedule
from parcomp.passes.place import Changes
from parcomp.plan import cluster_of
from parcomp.tracing import compiling

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Lowered:
    """A run, ready to be priced with any constants."""

    run: Run
    schedule: Schedule
    parameters: int

    def job(self, constants: Mapping[str, float] | None = None) -> Job:
        plan = self.run.plan
        cluster = replace(cluster_of(plan.cluster), **constants or {})
        free = self.schedule.program.symbols.free()
        sizes = {symbol: (plan.batch, plan.seq_len)[dimension.dim] for symbol, dimension in free.items()}
        return Job(plan, cluster, plan.nodes * cluster.gpus_per_node, sizes)

    def predicted_s(self, constants: Mapping[str, float] | None = None) -> float:
        return simulate(self.schedule, self.job(constants)).step_s

    @property
    def tokens(self) -> float:
        """Of a step, for each GPU."""
        plan = self.run.plan
        return plan.batch * plan.seq_len * plan.accumulate / plan.tp

    @property
    def published_s(self) -> float:
        if self.run.metric == "step_s":
            return self.run.value
        # AWS counts 6 FLOPs a parameter and token, whatever attention and recomputation add.
        per_token = 6 * self.parameters / 1e12 if self.run.metric == "tflops_per_gpu" else 1
        return self.tokens * per_token / self.run.value

    def error(self, constants: Mapping[str, float] | None = None) -> float:
        """Of the predicted throughput, relative to the published. Above 0, the model is too hopeful."""
        return self.published_s / self.predicted_s(constants) - 1


def lower(run: Run) -> Lowered:
    model = _model(run.model)
    # The batch and the hardware do not change a schedule.
    plan = replace(run.plan, batch=None, seq_len=None, accumulate=1, cluster=None, nodes=None)
    return Lowered(run, _schedule(run.model, plan), sum(p.numel() for p in model.parameters()))


@functools.cache
def _model(shape: Shape) -> nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config())).train()


@functools.cache
def _derived(shape: Shape, kernels: str, tp: int) -> tuple[Trace, Program]:
    plan, model = Plan(shard=1, tp=tp, kernels=kernels, precision="bf16"), _model(shape)
    trace = trace_example(model, None, plan, _CPU).trace
    with compiling(_CPU):
        return trace, pipeline.derive(trace, pipeline.store(model, trace, plan, 0), plan)


@functools.cache
def _schedule(shape: Shape, plan: Plan) -> Schedule:
    trace, program = _derived(shape, plan.kernels, plan.tp)
    # AWS's library offloads each layer's input.
    inputs = Changes(offloaded=frozenset({("input", 0, 0)} if plan.offload == "activations" else ()))
    recipe = tuple(Changes() if step.layer is None else inputs for step in program.steps)
    with compiling(_CPU):
        # The shard degree changes only the padding at the end of each flat buffer.
        program = replace(program, storage=pipeline.store(_model(shape), trace, plan, 0))
        return pipeline.finish(program, plan, recipe)
