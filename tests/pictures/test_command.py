"""`parcomp graph` from the outside: its files, its JSON and its exit codes."""

import json

import pytest
from typer.testing import CliRunner

import parcomp
from parcomp.cli.app import app
from tests.public_keys import pinned
from tests.verify import factories


def graph(factory, *arguments):
    line = ["graph", f"{factories.__name__}:{factory}", *map(str, arguments)]
    return CliRunner().invoke(app, line, catch_exceptions=False)


def test_a_page_has_every_pass_and_the_figures_of_explain(tmp_path):
    done = graph("noisy", "--nodes", 2, "-o", tmp_path / "a.html", "--json")
    assert done.exit_code == 0, done.stderr
    model, example = factories.noisy()
    printed, report = json.loads(done.stdout), parcomp.explain(model, parcomp.Plan(nodes=2), example=example)
    assert (printed["file"], printed["format"], printed["fits"]) == (str(tmp_path / "a.html"), "html", True)
    assert (printed["step_s"], printed["peak_bytes"]) == (report.step_s, report.peak_bytes)
    pinned("graph", printed)
    text = (tmp_path / "a.html").read_text(encoding="utf-8").partition('type="application/json">')[2]
    data, _ = json.JSONDecoder().raw_decode(text)
    assert (data["summary"]["step"], data["summary"]["peak"]) == (report.step_s, report.peak_bytes)
    assert {"fold", "differentiate", "reuse"} <= {x["name"] for x in data["passes"]}
    assert "def backward(" in data["code"]


def test_a_plan_that_does_not_fit_is_drawn_and_exits_with_1(tmp_path):
    done = graph("sound", "--memory", 100, "-o", tmp_path / "a.dot")
    assert done.exit_code == 1 and "does not fit" in done.stderr
    assert (tmp_path / "a.dot").read_text().startswith("digraph")


@pytest.mark.parametrize(("name", "message"), [("a.svg", "must end in"), ("absent/a.html", "no folder")])
def test_a_bad_file_is_refused_before_the_model_is_built(tmp_path, name, message):
    done = graph("raising", "-o", tmp_path / name)
    assert (done.exit_code, done.stdout) == (2, "") and message in done.stderr
    assert not any(tmp_path.iterdir())
