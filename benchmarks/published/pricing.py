"""Prices each run as `parcomp.explain` does, with one trace on meta for each model, kernels and precision."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published.runs import Run, Shape
from parcomp import Plan
from parcomp.cost.simulate import simulate
from parcomp.plan.machine import Machine
from parcomp.planner.outcome import Outcome
from parcomp.planner.study import Study


@dataclass(frozen=True, eq=False)
class Priced:
    run: Run
    outcome: Outcome
    parameters: int

    def predicted_s(self, constants: Mapping[str, float] | None = None) -> float:
        """Of a step, with these fields of its cluster changed."""
        job = self.outcome.job
        if not constants:
            return self.outcome.timeline.step_s
        if pipelined := self.outcome.pipelined:
            changed = replace(pipelined.job, cluster=replace(job.cluster, **constants))
            return replace(pipelined, job=changed).timeline(0).step_s
        changed = replace(job, cluster=replace(job.cluster, **constants))
        return simulate(self.outcome.placed.schedule, changed).step_s

    @property
    def tokens(self) -> float:
        """Of a step, for each GPU."""
        plan = self.run.plan
        return plan.batch * plan.seq_len * plan.accumulate / (plan.tp * plan.cp * plan.pp)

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


def price(runs: Iterable[Run]) -> Iterator[Priced]:
    studies: dict[tuple[Shape, str, str], Study] = {}
    for run in runs:
        if (key := (run.model, run.plan.kernels, run.plan.precision)) not in studies:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**run.model.config()))
            traced = Plan(kernels=run.plan.kernels, precision=run.plan.precision, cluster=run.plan.cluster)
            studies[key] = Study.offline(model.train(), traced)
        study = studies[key].on(Machine.described(run.plan))
        yield Priced(run, study.price(run.plan), sum(p.numel() for p in study.model.parameters()))
