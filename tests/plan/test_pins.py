"""The plan's `split` field, as a value and in files."""

import copy
import pickle

import pytest

from parcomp import Plan, PlanError

PINS = {"*.mlp": "none", "model.layers.0.mlp": "row"}
FILES = {
    "quoted.toml": '[split]\n"*.mlp" = "none"\n"model.layers.0.mlp" = "row"\n',
    "dotted.toml": 'split = {"*.mlp" = "none", model.layers.0.mlp = "row"}\n',
    "nested.yaml": 'split:\n  "*.mlp": none\n  model.layers:\n    0: {mlp: row}\n',
    "plan.json": '{"split": {"*.mlp": "none", "model.layers.0.mlp": "row"}}',
}


def test_a_plan_with_pins_is_an_immutable_value():
    given = dict(PINS)
    plan = Plan(split=given)
    given.clear()
    assert plan.split == PINS
    assert len({plan, copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))}) == 1
    assert plan != Plan(split=dict(reversed(PINS.items())))  # The later pattern wins, so order is meaning.
    with pytest.raises(TypeError):
        plan.split["lm_head"] = "none"


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_pins(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert Plan.load(tmp_path / name) == Plan(split=PINS)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"lm_head": "columns"}, "'columns' for 'lm_head'. Use 'none', 'column' or 'row'"),
        ({"lm_head": None}, "None for 'lm_head'"),
        ({None: "row"}, "the key None"),
        ({"a.b": "row", "a": {"b": "none"}}, "'a.b' twice"),
        (["lm_head"], "a mapping such as"),
    ],
)
def test_malformed_pins_are_refused(split, message):
    with pytest.raises(PlanError, match=message):
        Plan(split=split)
