"""A language model's checkpoint of version 1 resumes, and exports without the model's code at hand."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import parcomp
from parcomp.cli.app import app
from tests.models import tiny

# Written by `write_fixture` on two ranks. Never write it again: a new version gets a folder of its own.
VERSION_1 = Path(__file__).parent / "llama_version_1"
RATE = 0.5


def fixture_state(**plan):
    model = tiny(layers=1, hidden=8, vocab_size=8, tie_word_embeddings=True)
    parcomp.compile(model, parcomp.Plan(precision="fp32", **plan))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)}


def counted(parameter):
    return torch.arange(1.0, parameter.numel() + 1).view(parameter.shape)


def write_fixture(path):
    state = fixture_state(shard=2)
    for parameter in state["model"].parameters():
        parameter.data.copy_(counted(parameter))
        parameter.grad = parameter.detach() * 4
    state["optimizer"].step()
    parcomp.save(path, state)


def check_weights(model):
    for parameter in model.parameters():  # Adam's first step is its rate.
        torch.testing.assert_close(parcomp.full(parameter).cpu(), counted(parameter) - RATE)


def test_it_resumes():
    state = fixture_state()
    parcomp.load(VERSION_1, state)
    check_weights(state["model"])
    for parameter in state["model"].parameters():
        kept = state["optimizer"].state[parameter]
        assert kept["step"] == 1
        torch.testing.assert_close(parcomp.full(kept["exp_avg"]).cpu(), 0.4 * counted(parameter))
        torch.testing.assert_close(parcomp.full(kept["exp_avg_sq"]).cpu(), 0.016 * counted(parameter) ** 2)


def test_it_exports(tmp_path):
    done = CliRunner().invoke(app, ["checkpoint", "export", str(VERSION_1), "-o", str(tmp_path / "out")])
    assert done.exit_code == 0, done.stderr
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    check_weights(model)
