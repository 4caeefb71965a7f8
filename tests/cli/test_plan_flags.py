"""Every field of the plan is a flag, which means what it means in a file and overrides that."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Literal

import pytest
import typer
from typer.testing import CliRunner

from parcomp import Plan, PlanError
from parcomp.cli import plan_flags


def plan_from(*arguments):
    plans = []

    def command(plan: Plan):
        plans.append(plan)

    app = typer.Typer()
    app.command()(plan_flags.with_plan(command))
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return plans[0]


def test_flags_override_the_file_and_leave_the_rest(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text('shard = 8\nbatch = 4\nrecompute = 3\nkeep_logits = true\nreduce = "bf16"')
    assert plan_from(path) == Plan.load(path)
    flags = "--shard auto --batch none --recompute none --no-keep-logits --seq-len 4_096 --cluster 7"
    assert plan_from(path, *flags.split()) == Plan(recompute="none", reduce="bf16", seq_len=4096, cluster="7")


@pytest.mark.parametrize("text", ["0", "-2", "2.0", "", "two", "none"])
def test_a_bad_value_is_refused(text):
    with pytest.raises(PlanError, match=r"shard=.* is not valid"):
        plan_from("--shard", text)


def test_the_json_of_a_plan_is_a_plan_file(tmp_path):
    plan = Plan(shard=2, memory="38GiB", keep_logits=True)
    (tmp_path / "plan.json").write_text(json.dumps(plan_flags.plan_as_json(plan)))
    assert Plan.load(tmp_path / "plan.json") == plan


@dataclasses.dataclass
class LaterPlan:
    depth: int = 1
    marks: Mapping[str, Literal["a", "b"]] | None = None

    @classmethod
    def load(cls, path):
        return cls(marks={"x": "a", "y": "a"})


def test_new_fields_become_flags_and_mappings_merge(monkeypatch):
    monkeypatch.setattr(plan_flags, "Plan", LaterPlan)
    plan = plan_from("file", "--depth", 3, "--marks", "x=b", "--marks", "*.z = b")
    assert (plan.depth, list(plan.marks.items())) == (3, [("y", "a"), ("x", "b"), ("*.z", "b")])
    with pytest.raises(PlanError, match="GLOB=VALUE"):
        plan_from("--marks", "x")
    with pytest.raises(PlanError, match="'x' twice"):
        plan_from("--marks", "x=a", "--marks", "x=b")
