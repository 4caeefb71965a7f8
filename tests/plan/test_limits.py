"""What lies beyond a limit is refused before any work on it, and the limits are those that the docs state."""

from pathlib import Path

import pytest
import torch
from torch import nn

import parcomp
from parcomp import Cluster, Plan, PlanError, TraceError
from parcomp.plan import limits
from parcomp.plan.machine import Machine
from tests.training.watching import traces

DOUBLING = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.toml", "shard = 2\n" + "#" * limits.FILE_BYTES, "larger than 1 MiB"),
        ("p.toml", "[split]\n" + "a." * 40 + "b = 'row'", "more than 32 levels"),
        ("p.toml", "split = " + "[" * 5000, "more than 32 levels"),
        ("p.json", "[" * 100_000, "more than 32 levels"),
        ("p.yaml", "- " * 5000, "more than 32 levels"),
        ("p.yaml", "split: &a {b: *a}", "more than 32 levels"),
        ("p.yaml", DOUBLING, "aliases stand for more than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_beyond_a_limit_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(PlanError, match=f"{name}: .*{cause}"):
        Plan.load(tmp_path / name)


@pytest.mark.parametrize(
    ("field", "most"),
    [("shard", 2**20), ("nodes", 2**20), ("recompute", 4096), ("microbatches", 2**14), ("accumulate", 2**60)],
)
def test_a_number_is_taken_up_to_its_limit(field, most):
    assert getattr(Plan(**{field: most}), field) == most
    with pytest.raises(PlanError, match=f"{field}={most + 1} is beyond the limit. Use at most {most:,}"):
        Plan(**{field: most + 1})


def test_a_job_is_taken_up_to_the_limit_on_ranks():
    assert Machine.described(Plan(nodes=2**17)).world == limits.RANKS
    with pytest.raises(PlanError, match="Use at most nodes=131072"):
        Machine.described(Plan(nodes=2**17 + 1))
    with pytest.raises(PlanError, match="up to 1,048,576"):
        Cluster(gpus_per_node=10**14)


def test_a_model_or_a_call_beyond_a_limit_is_not_traced():
    deep, example = nn.Sequential(nn.Linear(2, 2), *[nn.Tanh()] * limits.LAYERS), (torch.zeros(2, 2),)
    with traces() as capture:
        with pytest.raises(TraceError, match="holds 4,097 layers"):
            parcomp.explain(deep, Plan(), example=example)
        with pytest.raises(PlanError, match="more than can be priced"):
            parcomp.explain(deep[:2], Plan(batch=2**50), example=example)
    assert not capture.called


def test_the_docs_state_every_limit():
    stated = (Path(__file__).parents[2] / "docs/limits.md").read_text().partition("## Sizes")[2]
    counts = limits.NESTING, limits.LAYERS, limits.RANKS, limits.LOCAL_RANKS, limits.MICROBATCHES
    wanted = [f"{n:,}" for n in (*counts, *limits.PRICED.values())]
    wanted += [f"{n // 2**20} MiB" for n in (limits.FILE_BYTES, limits.CONFIG_BYTES)]
    assert [text for text in wanted if f"| {text} |" not in stated] == []
