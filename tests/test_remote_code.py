"""The code that comes with a model runs on --trust-remote-code alone, and nothing ever asks about it."""

import json
import runpy
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils
from typer.testing import CliRunner

import parcomp
from examples.configured import causal_lm
from parcomp.cli.app import app
from parcomp.cli.models import resolve_model
from tests.models import tiny, tiny_config
from tests.test_examples import EXAMPLES
from tests.trainer.test_examples import command, folder  # noqa: F401 (`folder` is a fixture)

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
COMMANDS = ["explain", "search", "diff --tp 2", "code", "graph -o a.dot", "verify", "rehearse --device cpu"]


@pytest.fixture
def remote(tmp_path, monkeypatch, folder):  # noqa: F811
    """A model of a type of its own, whose code leaves the file `ran` beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (place := tmp_path / "remote").mkdir()
    for file in folder.iterdir():
        (place / file.name).write_bytes(file.read_bytes())
    (place / "own.py").write_text(CODE.format(mark=str(place / "ran")))
    edit(place, model_type="own", architectures=["OwnModel"], auto_map=AUTO_MAP)
    with mock.patch("builtins.input", return_value="y") as prompt:
        yield place
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    assert not prompt.called


def edit(place, **changes):
    (place / "config.json").write_text(json.dumps(json.loads((place / "config.json").read_text()) | changes))


def run(line, place):
    name, *flags = line.split()
    return CliRunner().invoke(
        app, [name, str(place), str(place / "plan.toml"), *flags], catch_exceptions=False
    )


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs_it_only_with_the_flag(remote, line):
    done = run(line, remote)
    assert done.exit_code == 2 and "--trust-remote-code" in done.stderr and not (remote / "ran").exists()
    (remote / "own.py").write_text("raise SystemExit('it ran')")
    done = run(f"{line} --trust-remote-code", remote)
    assert done.exit_code == 2 and "SystemExit: it ran" in done.stderr


def test_the_flag_prefers_the_models_own_class_to_transformers(remote):
    edit(remote, model_type="llama", _attn_implementation_internal="someone/kernel")
    model = resolve_model(str(remote), (notes := []).append).on_meta()
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "sdpa")
    assert "someone/kernel" in notes[0] and "--trust-remote-code" in notes[1]
    assert not (remote / "ran").exists()
    assert type(resolve_model(str(remote), print, True).on_meta()).__name__ == "OwnModel"


@pytest.mark.slow
@pytest.mark.parametrize("line", ["explain", "verify --device cpu", "rehearse --device cpu --steps 1"])
def test_a_trusted_model_is_priced_verified_and_rehearsed(remote, line):
    done = run(f"{line} --trust-remote-code", remote)
    assert done.exit_code == 0 and done.stdout.startswith("OwnModel"), done.stderr


def composite(remote):
    """Its constructor builds the decoder through an Auto class, which finds only remote code for it."""
    decoder = {"model_type": "vit", "auto_map": AUTO_MAP, "_name_or_path": str(remote)}
    parts = {"encoder": {"model_type": "bert"}, "decoder": decoder}
    return {"model_type": "encoder-decoder", "architectures": ["EncoderDecoderModel"], **parts}


def test_a_part_of_a_model_cannot_ask(remote):
    (remote / "config.json").write_text(json.dumps(composite(remote)))
    done = run("explain", remote)
    assert done.exit_code == 2 and "cannot build" in done.stderr and not (remote / "ran").exists()


def test_weights_and_exports_do_not_run_it(remote, tmp_path):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(layers=1, vocab_size=256))
    (remote / "custom_generate").mkdir()
    (remote / "custom_generate" / "generate.py").write_text((remote / "own.py").read_text())
    parcomp.compile(model, parcomp.Plan(precision="fp32"), weights=str(remote))
    model.config.auto_map, model.config.name_or_path = AUTO_MAP, str(remote)
    model.save_pretrained("saved")
    parcomp.save("run", {"model": model})
    assert CliRunner().invoke(app, "checkpoint export run -o out").exit_code == 0

    with mock.patch("parcomp.pretrained.offline.describe", return_value={"config": composite(remote)}):
        parcomp.save("run", {"model": tiny()})
    done = CliRunner().invoke(app, "checkpoint export run -o out", catch_exceptions=False)
    assert done.exit_code == 2 and "cannot build" in done.stderr and not (remote / "ran").exists()


def run_example(script, remote, *options):
    sys.path.insert(0, str(EXAMPLES))
    with mock.patch.object(sys, "argv", command(script, remote, "out", *options)):
        runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.parametrize("script", ["train.py", "lora.py", "trainer.py"])
def test_an_example_runs_it_only_with_the_flag(remote, script, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(script, remote)
    assert "custom code" in capsys.readouterr().err and not (remote / "ran").exists()
    (remote / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(SystemExit, match="it ran"):
        run_example(script, remote, "--trust-remote-code")


def test_the_examples_take_no_kernel_that_a_config_names(remote):
    edit(remote, model_type="llama", attn_implementation="someone/kernel")
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert causal_lm(str(remote), False).config._attn_implementation == "sdpa"
