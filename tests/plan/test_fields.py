import copy
import dataclasses
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parcomp.errors import PlanError
from parcomp.plan import Plan

ROOT = Path(__file__).parents[2]
FIELDS = [field.name for field in dataclasses.fields(Plan)]


def test_plan_is_a_frozen_keyword_only_value():
    plan = Plan(shard=2, recompute=3, memory="38GiB")
    assert plan == pickle.loads(pickle.dumps(plan)) == copy.deepcopy(plan) != Plan()
    assert hash(plan) == hash(dataclasses.replace(plan))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.shard = 4
    with pytest.raises(TypeError):
        Plan(2)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tp", "auto"),
        ("recompute", 0),
        ("recompute", "full"),
        ("offload", "optimizer"),
        ("memory", 2**35),
        ("memory", "38GiB"),
        ("host_memory", "1.5 TB"),
        ("optimizer_bytes", 0),
        ("precision", "fp8"),
        ("keep_logits", True),
        ("cluster", "p4d"),
        ("cluster", Path("ours.toml")),
    ],
)
def test_valid_value_is_kept(field, value):
    assert getattr(Plan(**{field: value}), field) == value


@pytest.mark.parametrize(
    ("field", "value", "remedy"),
    [
        ("shard", 0, "'auto' or a whole number from 1 up"),
        ("shard", "8", "a whole number"),
        ("shard", None, "'auto'"),
        ("batch", "auto", "a whole number from 1 up"),
        ("seq_len", 4096.0, "a whole number"),
        ("recompute", "all", "'auto', 'none', 'full' or a whole number from 0 up"),
        ("memory", "38", "'38GiB'"),
        ("memory", "0GiB", "'38GiB'"),
        ("reduce", "auto", "'fp32' or 'bf16'"),
        ("keep_logits", 1, "True or False"),
        ("cluster", "", "preset"),
    ],
)
def test_invalid_value_is_refused_with_those_that_work(field, value, remedy):
    with pytest.raises(PlanError, match=re.escape(f"{field}={value!r}") + ".*" + re.escape(remedy)):
        Plan(**{field: value})


@pytest.mark.parametrize("field", FIELDS)
def test_every_field_is_checked_and_bools_are_not_numbers(field):
    for value in [-1, 1.5, [1], "no" if field == "keep_logits" else True]:
        with pytest.raises(PlanError, match=f"^{field}="):
            Plan(**{field: value})


def test_numpy_integer_gives_the_same_text_as_a_python_one():
    assert repr(Plan(batch=np.int64(4))) == repr(Plan(batch=4))


@pytest.mark.parametrize("field", ["precision", "reduce"])
def test_fp16_is_refused_with_the_reason(field):
    with pytest.raises(PlanError, match=r"loss is scaled.*'bf16'"):
        Plan(**{field: "fp16"})


@pytest.mark.parametrize(("typed", "meant"), [("shards", "shard"), ("batch_size", "batch"), ("TP", "tp")])
def test_unknown_field_names_the_nearest(typed, meant):
    with pytest.raises(PlanError, match=f"'{typed}' is not a plan field; the nearest is '{meant}'"):
        Plan(**{typed: 2})


def test_reference_page_has_a_row_for_every_field():
    lines = (ROOT / "docs/plan.md").read_text().splitlines()
    first_cells = " ".join(line.split("|")[1] for line in lines if line.startswith("| `"))
    assert [field for field in FIELDS if f"`{field}`" not in first_cells] == []


def test_plans_need_no_torch():
    check = "import sys, parcomp.plan; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
