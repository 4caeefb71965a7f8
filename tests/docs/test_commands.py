"""The manual's `parcomp` commands and its files work as they are written.

Presets keep their widths, and are cut to four layers.
"""

import re
import shlex

import pytest
from typer.testing import CliRunner

import parcomp
from parcomp.cli.app import app
from parcomp.cli.presets import PRESETS
from tests.docs.pages import PAGES, blocks
from tests.models import tiny

# These measure a GPU, so only their flags are read here. tests/measure runs them on a CPU.
MEASURING = ("calibrate", "rehearse")


def commands(page):
    lines = (shlex.split(x, comments=True) for text in blocks(page, "sh") for x in logical_lines(text))
    return [words[1:] for words in lines if words and words[0].endswith("parcomp")]


def logical_lines(text):
    return text.replace("\\\n", " ").splitlines()


WITH_COMMANDS = [page for page in PAGES if commands(page)]


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_every_command_and_flag_exists(page):
    for words in commands(page):
        done = CliRunner().invoke(app, [*words, "--help"])
        assert done.exit_code == 0, (words, done.output)


def test_a_flag_that_does_not_exist_is_noticed_beside_help():
    assert CliRunner().invoke(app, ["explain", "llama2-7b", "--shards", "2", "--help"]).exit_code == 2


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "page", [x for x in WITH_COMMANDS if any(w[0] not in MEASURING for w in commands(x))]
)
def test_commands_run_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in PRESETS.items():
        if "num_hidden_layers" in config:
            monkeypatch.setitem(PRESETS, name, config | {"num_hidden_layers": 4})
    parcomp.Plan(shard=8, batch=1, seq_len=4096).save("plan.toml")
    for text, file in re.findall(r"^echo '(.*)' > (\S+)$", "".join(blocks(page, "sh")), re.M):
        (tmp_path / file).write_text(text)
    if any(words[0] == "checkpoint" for words in commands(page)):
        parcomp.save("run/step-500", {"model": tiny()})
    for words in commands(page):
        if words[0] not in MEASURING:
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, (words, done.output)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_files_load(page, tmp_path):
    kind = parcomp.Cluster if page == "cost-model.md" else parcomp.Plan
    for text in blocks(page, "toml"):
        (tmp_path / "file.toml").write_text(text)
        assert kind.load(tmp_path / "file.toml") != kind()
