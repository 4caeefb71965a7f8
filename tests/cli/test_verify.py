"""`parcomp verify` from the outside: its exit codes, its text and its JSON."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from parcomp.cli.app import app
from parcomp.cli.terminal import say
from parcomp.verify import check
from parcomp.verify.launch import RankFailure
from tests.public_keys import pinned
from tests.ranks import ROOT, clean_environment
from tests.verify.factories import MARKUP

FACTORIES = "tests.verify.factories"


@pytest.fixture
def verify(ranks, monkeypatch):
    """The command in this process, with the shared pool as its ranks."""
    monkeypatch.setattr(check, "launch", lambda call, size, gpus, timeout: ranks.run(size, call))
    return lambda line: CliRunner().invoke(app, f"verify --device cpu {line}", catch_exceptions=False)


def python(*arguments, cwd=ROOT):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=clean_environment(), capture_output=True, text=True)


def test_a_wrong_gradient_on_real_ranks_exits_with_1_and_is_named_in_json(tmp_path):
    (tmp_path / "mine.py").write_text(f"from {FACTORIES} import wrong_on_ranks")
    # -P keeps the current directory off the path, as it is for the console script.
    done = python(
        "-P", "-m", "parcomp", "verify", "mine:wrong_on_ranks", "--device=cpu", "--json", cwd=tmp_path
    )
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["first_difference"], report["ranks"]) == (False, f"{MARKUP}.weight", 2)
    check = pinned("verify checks", pinned("verify", report)["checks"][0])
    first = pinned("verify checks differences", check["differences"][0])
    assert first["ranks"] == [0, 1] and first["error"] == pytest.approx(0.01 * first["norm"], rel=0.01)


def test_a_preset_with_a_plan_file_passes(verify):
    done = verify(f"llama3.2-1b {ROOT / 'examples/plan.toml'} --shard 2 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"], report["first_difference"]) == (0, True, None)
    assert [(own["batch"], own["compared"]) for own in report["checks"]] == [("plain", 20), ("padded", 20)]
    assert report["plan"]["precision"] == "fp32" and any("Shrunk" in note for note in report["notes"])


@pytest.mark.slow
def test_context_parallelism_is_checked_and_accounted_for(verify):
    done = verify("llama3.2-1b --cp 4 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ranks"], report["plan"]["cp"]) == (0, 4, 4)
    assert report["context_parallelism"][0].startswith("Each of 4 ranks")


@pytest.mark.parametrize(
    ("name", "code", "end"),
    [
        ("sound", 0, "OK: every gradient matches the unmodified model's."),
        ("wrong_on_ranks", 1, f" {MARKUP}.weight"),
    ],
)
def test_the_last_line_is_the_verdict(verify, name, code, end):
    done = verify(f"{FACTORIES}:{name}")
    assert done.exit_code == code and done.stdout.endswith(end + "\n")
    assert "shard is auto" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lama3-8b", "The nearest preset is llama3-8b"),
        ("./absent/config.json", "no preset, file or folder"),
        ("absent.module:make", "cannot import absent.module"),
        ("llama3-8b absent.toml", "absent.toml: cannot be read"),
        ("llama3-8b --precision fp16", "fp16's narrow range"),
        ("llama3-8b --shards 2", "--shard"),
        (f"{FACTORIES}:branching", "cannot trace"),
    ],
)
def test_bad_input_exits_with_2(verify, line, message):
    done = verify(f"{line} --json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_lost_rank_exits_with_1(verify, monkeypatch):
    def launch(*_):
        raise RankFailure("rank 1 died")

    monkeypatch.setattr(check, "launch", launch)
    done = verify(f"{FACTORIES}:sound")
    assert done.exit_code == 1 and done.stderr.endswith("parcomp: rank 1 died\n")


def test_names_stay_text(capsys):
    say("[bold]a[/x] :smile: \x1b[2J", "b\nOK")
    assert capsys.readouterr().out == "[bold]a[/x] :smile: \\x1b[2J\nb\\nOK\n"


@pytest.mark.slow
def test_expert_parallelism_is_checked_on_fewer_ranks(verify):
    done = verify("qwen3-30b-a3b --ep 16 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ranks"], report["plan"]["ep"]) == (0, 4, 4)
    assert "ep=16: checking ep=4 instead." in report["notes"]
