import json

import pytest
import torch
from typer.testing import CliRunner

from parcomp.cli.app import app
from tests.ranks import LAUNCHER_VARIABLES


@pytest.fixture
def no_gpu(monkeypatch):
    """This process as a lone one without a GPU, which it is not once the test is over."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in LAUNCHER_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run(no_gpu):
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False)


@pytest.fixture
def config(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2, **sizes}))
    return path
