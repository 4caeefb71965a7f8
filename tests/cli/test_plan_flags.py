"""Every field of the plan is a flag, which means what it means in a file and overrides that."""

import json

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


@pytest.mark.parametrize("text", ["0", "-2", "2.5", "", "two", "none"])
def test_a_bad_value_is_refused(text):
    with pytest.raises(PlanError, match=r"shard=.* is not valid"):
        plan_from("--shard", text)


def test_the_json_of_a_plan_is_a_plan_file(tmp_path):
    plan = Plan(shard=2, memory="38GiB", keep_logits=True)
    (tmp_path / "plan.json").write_text(json.dumps(plan.to_dict()))
    assert Plan.load(tmp_path / "plan.json") == plan


def test_flags_are_read_as_a_file_is():
    flags = "--tp 2.0 --precision BF16 --offload off --batch None --split a=Row"
    assert repr(plan_from(*flags.split())) == repr(
        Plan(tp=2, precision="bf16", offload="none", split={"a": "row"})
    )


def test_split_flags_come_after_the_files_entries(tmp_path):
    (tmp_path / "plan.yaml").write_text("split: {x: row, y: row}")
    plan = plan_from(tmp_path / "plan.yaml", "--split", "x=none", "--split", "*.z = column")
    assert list(plan.split.items()) == [("y", "row"), ("x", "none"), ("*.z", "column")]
    with pytest.raises(PlanError, match="GLOB=VALUE"):
        plan_from("--split", "x")
    with pytest.raises(PlanError, match="'x' twice"):
        plan_from("--split", "x=row", "--split", "x=none")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("4M", 2**22),
        ("4Mi", 2**22),
        ("0.5m", 2**19),
        ("32k", 2**15),
        ("4,194,304", 2**22),
        ("4e6", 4_000_000),
    ],
)
def test_large_numbers_are_read_as_people_type_them(text, tokens):
    assert plan_from("--global-tokens", text).global_tokens == tokens


def test_a_number_that_could_mean_two_things_is_spelled_out(capsys):
    plan_flags._value("global_tokens", "4M")
    assert "read as 4_194_304. For powers of 1000, write 4_000_000" in capsys.readouterr().err
    with pytest.raises(PlanError, match="4_404_019 or 4_200_000"):
        plan_from("--global-tokens", "4.2M")
    for flag, text in (
        ("--nodes", "1k"),
        ("--seq-len", "4,09"),
        ("--seq-len", "4.096"),
        ("--batch", "1.5e0"),
    ):
        with pytest.raises(PlanError, match="is not valid"):
            plan_from(flag, text)
