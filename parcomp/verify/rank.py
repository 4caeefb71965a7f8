"""One rank's part: compile the model, run each case, and measure every gradient against the reference."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parcomp.api import compile
from parcomp.plan import Plan
from parcomp.runtime.sharded import full
from parcomp.verify import judge
from parcomp.verify.reference import Reference
from parcomp.verify.sources import Source
from parcomp.verify.step import Case, run_step
from parcomp.verify.subject import prepare, tensors


@dataclass(frozen=True)
class Job:
    """`values` are the reference's weights and buffers, since a seed does not settle every factory's."""

    source: Source
    values: Mapping[str, torch.Tensor]
    plan: Plan
    cases: Mapping[str, Case]
    references: Mapping[str, Reference]


@dataclass(frozen=True)
class Findings:
    """What one rank saw: for each case, a gap for each parameter in the reference's order."""

    gaps: Mapping[str, list[judge.Gap]]
    tensor_parallelism: list[str]
    warnings: list[str]
    context_parallelism: list[str] = field(default_factory=list)


def examine(job: Job) -> Findings:
    """Collective. Every rank judges the gradients as it sees them, since one replica alone may be wrong."""
    model: Any = prepare(job.source).model
    for name, tensor in tensors(model).items():
        tensor.data = job.values[name].clone()
    example = next(iter(job.cases.values()))[0][0]
    with warnings.catch_warnings(record=True) as caught:
        compile(model, job.plan, example=example)
        gaps: dict[str, list[judge.Gap]] = {}
        code = ""
        for name, case in job.cases.items():
            assert model.data_size == len(case), f"{model.data_size} data ranks, and batches for {len(case)}"
            model.zero_grad()
            run_step(model, case, model.data_rank)
            gaps[name] = _measure(model, job.references[name])
            code = code or model.generated_code
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return Findings(gaps, account(code, "Tensor"), list(dict.fromkeys(said)), account(code, "Context"))


def account(code: str, kind: str) -> list[str]:
    """What the comment at the top of generated code says of one kind of parallelism."""
    header = itertools.takewhile(lambda line: line.startswith("#"), code.splitlines())
    section = list(itertools.dropwhile(lambda line: line.rstrip() != f"# {kind} parallelism:", header))[1:]
    indent = "#   "
    return [
        line.removeprefix(indent) for line in itertools.takewhile(lambda x: x.startswith(indent), section)
    ]


def _measure(model: nn.Module, reference: Reference) -> list[judge.Gap]:
    parameters = dict(model.named_parameters())
    gaps = []
    for name, want in reference.gradients.items():
        gradient = parameters[name].grad
        got = None if gradient is None else full(gradient)
        gaps.append(judge.measure(name, got, want, reference.allowances.get(name)))
    return gaps
