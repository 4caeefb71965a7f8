import re

import pytest

from parcomp.errors import PlanError
from parcomp.plan import Plan

PLAN = Plan(shard=8, seq_len=4096, recompute="none", keep_logits=True)
TEXTS = {
    "toml": 'shard = 8\nseq_len = 4_096  # tokens\nrecompute = "none"\nkeep_logits = true\n',
    "yaml": "shard: 8\nseq_len: 4_096\nrecompute: none\nkeep_logits: true\nbatch: null\n",
    "json": '{"shard": 8,\n"seq_len": 4096, "recompute": "none", "keep_logits": true, "batch": null}',
}


def load(folder, name, text, **how):
    (folder / name).write_text(text, **how)
    return Plan.load(folder / name)


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_format_gives_the_same_plan_however_it_was_saved(tmp_path, suffix, encoding, newline):
    assert load(tmp_path, f"plan.{suffix}", TEXTS[suffix], encoding=encoding, newline=newline) == PLAN


@pytest.mark.parametrize(("name", "text"), [("p.toml", ""), ("p.YML", "# nothing\n"), ("p.json", "{}")])
def test_file_without_fields_is_refused(tmp_path, name, text):
    with pytest.raises(PlanError, match="sets no field"):
        load(tmp_path, name, text)


@pytest.mark.parametrize("suffix", TEXTS)
def test_no_break_spaces_are_spaces(tmp_path, suffix):
    text = TEXTS[suffix].replace(" ", "\N{NO-BREAK SPACE}")
    assert load(tmp_path, f"plan.{suffix}", text, encoding="utf-8") == PLAN


def test_yaml_number_with_a_leading_zero_is_not_octal(tmp_path):
    assert load(tmp_path, "plan.yaml", "batch: 010").batch == 10


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.toml", "shard = 2\nshard = 4", "given twice (at line 2"),
        ("p.toml", 'shard = "8"', "no quotes"),
        ("p.yaml", "shard: 2\n'shard': 4", "'shard' is given twice"),
        ("p.json", '{"shard": 2, "shard": 4}', "'shard' is given twice"),
        ("p.toml", "seq-len = 2", "the nearest is 'seq_len'"),
        ("p.toml", "[plan]\nshard = 2", "'plan' is not a plan field"),
        ("p.yaml", "1: 2", "1 is not a plan field"),
        ("p.yaml", "batch: 1:30", "batch='1:30' is not valid"),
        ("p.yaml", "recompute: no", "recompute=False is not valid"),
        ("p.yaml", "- shard: 2", "expected a mapping"),
        ("p.yaml", "shard: 2\n---\nshard: 4", "not valid YAML"),
        ("p.json", '{"shard": }', "not valid JSON"),
        ("p.toml", "recompute = full", "not valid TOML"),
        ("p.ini", "shard = 2", ".toml, .yaml, .yml, .json"),
    ],
)
def test_bad_file_is_refused_by_name_and_cause(tmp_path, name, text, cause):
    with pytest.raises(PlanError, match=f"{re.escape(name)}: .*{re.escape(cause)}"):
        load(tmp_path, name, text)


def test_unreadable_file_is_a_plan_error(tmp_path):
    with pytest.raises(PlanError, match=r"absent\.toml: cannot be read"):
        Plan.load(str(tmp_path / "absent.toml"))
    with pytest.raises(PlanError, match="Save it as UTF-8"):
        load(tmp_path, "plan.toml", "# café", encoding="latin-1")
