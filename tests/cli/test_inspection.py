"""`explain`, `search`, `diff` and `code` from the outside: their exit codes, text, JSON and files."""

import errno
import json
import os
from unittest import mock

import pytest
from typer.testing import CliRunner

import parcomp
from parcomp import Plan
from parcomp.cli.app import app
from parcomp.cli.models import resolve_model
from parcomp.cli.outputs import write_output
from parcomp.planner.study import Study
from tests.cli.test_verify import python
from tests.models import tiny, tiny_config, tokens
from tests.public_keys import pinned
from tests.report.factories import stack

FACTORIES = "tests.report.factories"
STACK = f"{FACTORIES}:stack"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


def run(line, code=0):
    done = CliRunner().invoke(app, line, catch_exceptions=False)
    assert done.exit_code == code, done.stderr
    return done


def as_json(line, code=0):
    return json.loads(run(f"{line} --json", code).stdout)


def test_explain_prints_the_report_that_python_gives():
    model, example = stack()
    report = parcomp.explain(model, Plan(shard=4), example=example)
    assert run(f"explain {STACK} --shard 4").stdout == f"{report}\n"
    found = as_json(f"explain {STACK} --shard 4")
    assert found == report.to_dict()
    pinned("explain memory", found["memory"])
    for key in ("buffers", "collectives", "segments", "weights", "advice"):
        pinned(f"explain {key}", found[key][0])
    pinned("explain segments activations", found["segments"][1]["activations"][0])


def test_stdout_is_json_alone_and_a_plan_that_does_not_fit_exits_with_1():
    done = python(
        "-m", "parcomp", "explain", f"{FACTORIES}:talkative", "--shard=1", "--memory=150kB", "--json"
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["fits"], report["budget_bytes"]) == (1, False, 150_000)
    assert report["advice"] and "from Python" in done.stderr and "from C" in done.stderr


@pytest.mark.parametrize("name", ["best.toml", pytest.param("best.yaml", marks=pytest.mark.slow)])
def test_explain_reproduces_the_plan_that_search_wrote(name):
    done = run(f"search {STACK} --tp 1 --shard 8 --memory 3MB --top 2 -o {name} --json")
    first, second = json.loads(done.stdout)
    assert first["tokens_per_s_per_gpu"] >= second["tokens_per_s_per_gpu"] and "Pricing" in done.stderr
    assert first["plan"]["batch"] > 4 and first["plan"]["cluster"] == "p4d"
    assert as_json(f"explain {STACK} {name}") | {"advice": []} == first


@pytest.mark.slow
def test_search_opens_tp_and_batch_unless_they_are_given(tmp_path):
    def tried(line, field):
        return {x["plan"][field] for x in as_json(f"search {STACK} --shard 1 --top 99 {line}")}

    (tmp_path / "two.json").write_text('{"gpu": "A100-80GB", "gpus_per_node": 2}')
    (tmp_path / "plan.toml").write_text("tp = 1")
    assert tried("--batch 4 --cluster two.json", "tp") == {1, 2}
    assert tried("plan.toml --batch 4", "tp") == {1}
    # compile would refuse the example, of 4 rows, under a smaller batch.
    assert tried("plan.toml", "batch") == {4, 8, 16, 32, 64}


@pytest.mark.slow
def test_search_writes_nothing_and_advises_where_no_plan_fits(tmp_path):
    (tmp_path / "best.toml").write_text("as it was")
    done = run(f"search {STACK} --tp 1 --pp 1 --batch 4 --memory 100kB -o best.toml", 1)
    assert "No plan fits" in done.stdout and "What would fit" in done.stdout
    assert (tmp_path / "best.toml").read_text() == "as it was"


def test_diff_applies_flags_to_both_plans_and_traces_once():
    Plan(shard=8, recompute="none").save("a.toml")
    Plan(shard=2, recompute="full").save("b.yaml")
    with mock.patch.object(Study, "offline", wraps=Study.offline) as tracing:
        found = pinned("diff", as_json(f"diff {STACK} a.toml b.yaml --nodes 2 --keep-gathered 0 --code"))
    assert tracing.call_count == 1 and found["a"]["gpus"] == found["b"]["gpus"] == 16
    assert found["fields"] == {"shard": {"a": 8, "b": 2}, "recompute": {"a": "none", "b": "full"}}
    assert found["figures"]["step_s"]["ratio"] == found["b"]["step_s"] / found["a"]["step_s"]
    assert found["collectives"] and ("keep", "recompute") in [(x["a"], x["b"]) for x in found["placements"]]
    assert any(line.startswith("+") and "recomputed" in line for line in found["code"].splitlines())


@pytest.mark.slow
def test_diff_of_one_file_is_against_the_flags_and_traces_again_where_it_must():
    Plan(shard=8).save("a.toml")
    found = as_json(f"diff {STACK} a.toml --precision fp32")
    assert found["fields"]["precision"] == {"a": "bf16", "b": "fp32"}
    assert found["b"] == as_json(f"explain {STACK} a.toml --precision fp32") | {"advice": []}


def code_that_runs(path, make):
    model, example = make()
    parcomp.compile(model, Plan.load(path), example=example)
    (model(*example) if example else model(**tokens(0, 4, 64)).loss).backward()
    return model.generated_code


def llama():
    return tiny(), None


@pytest.mark.parametrize("is_llama", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_code_is_what_a_real_compile_runs(ranks, tmp_path, is_llama):
    tiny_config().save_pretrained("llama")
    name, make, sizes = (
        ("llama", llama, {"tp": 2, "batch": 4, "seq_len": 64}) if is_llama else (STACK, stack, {})
    )
    cluster = parcomp.Cluster(gpus_per_node=2)
    # Giving up CUDA graphs would save the memory without changing the code.
    Plan(cluster=cluster, precision="fp32", cuda_graphs="none", **sizes).save("roomy.toml")
    roomy = as_json(f"explain {name} roomy.toml")["peak_bytes"]
    plan = f"roomy.toml --memory {int(0.9 * roomy)} --offload none"
    found = pinned("code", as_json(f"code {name} {plan} -o module.py"))
    Plan(**found["plan"]).save("plan.toml")
    real = ranks.run(2, code_that_runs, tmp_path / "plan.toml", make)[0]
    assert found["code"] == real.replace("torch.device('cpu')", "torch.device('cuda')")
    assert (tmp_path / "module.py").read_text() == found["code"] != run(f"code {name} roomy.toml").stdout


def test_code_replaces_a_file_only_with_a_whole_one_and_never_a_pipe(tmp_path):
    (tmp_path / "kept.py").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "kept.py cannot be written: No space left" in run(f"code {STACK} -o kept.py", 2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    os.mkfifo("pipe")
    with open("pipe", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as pipe:
        write_output("pipe", "text")
        assert pipe.read() == "text"


def test_the_code_of_a_plan_that_does_not_fit_exits_with_1():
    done = run(f"code {STACK} --memory 1kB", 1)
    assert done.stdout.startswith("# Generated by parcomp") and "does not fit" in done.stderr


def test_a_factorys_weights_are_never_made_unless_it_reads_them():
    model, (x,) = resolve_model(f"{FACTORIES}:enormous", print).weightless()
    assert all(p.is_meta for p in model.parameters()) and not x.is_meta
    assert len(list(model.parameters())) == len(list(model.named_parameters(remove_duplicate=False))) - 1
    assert resolve_model(f"{FACTORIES}:reading_its_weights", print).weightless()[0].scale > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain lama2-7b", "The nearest preset is llama2-7b"),
        ("explain llama2-7b --shard 64", "set nodes=8"),
        ("explain llama2-7b --seq-len 4e17", "more than can be priced"),
        ("explain llama2-7b --cluster p6", "not a preset cluster"),
        ("explain llama2-7b --nodes 256 --seq-len 4k --global-tokens 4M", "With tp=2"),
        ("explain tests.verify.factories:no_example", "example"),
        ("explain tests.verify.factories:branching", "cannot trace"),
        ("search llama2-7b -o best.txt", "must end in one of .toml"),
        ("search llama2-7b -o absent/best.toml", "no folder absent"),
        ("search . -o config.json", "would write over"),
        ("code llama2-7b -o .", "is a folder"),
        ("code llama2-7b plan.json -o plan.json", "would write over"),
        ("graph llama2-7b plan.json -o plan.json", "would write over"),
        ("graph . -o config.json", "would write over"),
        ("diff llama2-7b config.json", "nothing to compare"),
        ("diff llama2-7b absent.toml --tp 2", "absent.toml: cannot be read"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(tmp_path, line, message):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "plan.json").write_text('{"shard": 8}')
    done = run(f"{line} --json", 2)
    assert done.stdout == "" and message in done.stderr and done.stderr.count("parcomp: ") == 1
