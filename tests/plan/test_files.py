import re
import tomllib
from pathlib import Path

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
    (folder / name).write_text(text, **{"encoding": "utf-8"} | how)
    return Plan.load(folder / name)


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_format_gives_the_same_plan_however_it_was_saved(tmp_path, suffix, encoding, newline):
    assert load(tmp_path, f"plan.{suffix}", TEXTS[suffix], encoding=encoding, newline=newline) == PLAN


@pytest.mark.parametrize(
    ("name", "text"), [("p.toml", ""), ("p.YML", "# nothing\n"), ("p.json", "{}"), ("p.json", "")]
)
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
    ("name", "text", "fields"),
    [
        (
            "p.toml",
            'Seq-Len = "4,096"\nTP = 2.0\n"live calls" = " 3 "',
            {"seq_len": 4096, "tp": 2, "live_calls": 3},
        ),
        ("p.toml", 'precision = "BF16"\nshard = " Auto"\nbatch = "None"', {"precision": "bf16"}),
        ("p.toml", 'recompute = false\nkeep_logits = "True"', {"recompute": "none", "keep_logits": True}),
        (
            "p.toml",
            'memory = " 38  GiB"\nhost_memory = 4e10',
            {"memory": "38 GiB", "host_memory": 4 * 10**10},
        ),
        ("p.json", '{"global_tokens": 4e6, "batch": "8.0"}', {"global_tokens": 4_000_000, "batch": 8}),
        ("p.yaml", "offload: off\ncuda-graphs: No", {"offload": "none", "cuda_graphs": "none"}),
        ("p.yaml", "recompute: no\nkeep_logits: yes", {"recompute": "none", "keep_logits": True}),
        ("p.yaml", "keep_logits: OFF\nseq_len: 32Ki", {"seq_len": 32768}),
        ("p.yaml", "split: {No: ROW, a-b: {on: off}}", {"split": {"No": "row", "a-b.on": "none"}}),
        ("p.yaml", "<<: {shard: 2, tp: 2}\ntp: 4", {"shard": 2, "tp": 4}),
    ],
)
def test_keys_and_values_are_read_as_people_type_them(tmp_path, name, text, fields):
    # Ranks compare plans by their text, in which 2.0 is not 2.
    assert repr(load(tmp_path, name, text)) == repr(Plan(**fields))


def test_a_suffix_that_has_two_meanings_is_spelled_out():
    with pytest.warns(UserWarning, match="global_tokens=4M is read as 4_194_304"):
        assert Plan.load({"global-tokens": "4M"}).global_tokens == 2**22


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.toml", "shard = 2\nshard = 4", "given twice, at line 2: 'shard = 4'"),
        ("p.toml", "seq_len = 2\nSeq-Len = 2", "'seq_len' is given twice, as 'seq_len' and 'Seq-Len'"),
        ("p.toml", "shard = 8.5", "shard=8.5 is not valid"),
        ("p.toml", "seq_len = 4.000", "seq_len='4.000' is not valid"),
        ("p.yaml", "seq_len: 4.000", "seq_len='4.000' is not valid"),
        ("p.json", '{"seq_len": 4.000}', "seq_len='4.000' is not valid"),
        ("p.json", '{"shard": NaN}', "shard=nan is not valid"),
        ("p.yaml", "memory: 38,5 GiB", "text such as '38GiB'"),
        ("p.yaml", "shard: no", "shard='no' is not valid"),
        ("p.yaml", "offload:", "offload=None is not valid"),
        ("p.yaml", "shard = 2", "A line is key: value"),
        ("p.yaml", "split:\n  *.mlp: none", "line 2: '*.mlp: none'. A line is key: value"),
        ("p.yaml", "split:\n\tmlp: none", "indented with spaces"),
        ("p.yaml", "shard: \0", "unacceptable character"),
        ("p.json", '{"shard": 2,\n}', "no comma after the last item"),
        ("p.toml", "```toml\nshard = 2\n```", "line 1: '```toml'"),
        ("p.toml", "recompute = \u201cfull\u201d", "straight quotes"),
        ("p.toml", 'tp = 2\nrecompute = """full', "at line 2"),
        ("p.yaml", "shard: 2\n'shard': 4", "'shard' is given twice"),
        ("p.json", '{"shard": 2, "shard": 4}', "'shard' is given twice"),
        ("p.toml", "seq-length = 2", "the nearest is 'seq_len'"),
        ("p.toml", "[plan]\nshard = 2", "'plan' is not a plan field"),
        ("p.yaml", "1: 2", "1 is not a plan field"),
        ("p.yaml", "batch: 1:30", "batch='1:30' is not valid"),
        ("p.yaml", "recompute: yes", "recompute='yes' is not valid. Use 'auto', 'none', 'full'"),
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
    with pytest.raises(PlanError, match="the path of a file, or a mapping, not None"):
        Plan.load(None)
    with pytest.raises(PlanError, match=r"absent\.toml: cannot be read"):
        Plan.load(str(tmp_path / "absent.toml"))
    with pytest.raises(PlanError, match="Save it as UTF-8"):
        load(tmp_path, "plan.toml", "# café", encoding="latin-1")


def test_a_file_of_version_one_with_every_key_loads():
    path = Path(__file__).with_name("plan_version_1.toml")
    stored = tomllib.loads(path.read_text())
    assert stored.pop("version") == 1
    assert stored.items() <= Plan.load(path).to_dict().items()


def test_a_saved_plan_has_its_version_and_a_later_one_is_refused(tmp_path):
    Plan().save(tmp_path / "plan.toml")
    assert tomllib.loads((tmp_path / "plan.toml").read_text()) == {"version": 1}
    assert Plan.load(tmp_path / "plan.toml") == Plan()
    with pytest.raises(PlanError, match=r"version 2 of the format.*Upgrade parcomp"):
        load(tmp_path, "later.toml", "version = 2\nnew_key = 1")
