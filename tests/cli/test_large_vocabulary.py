"""The command line's estimate counts the buffers that a very large head needs for a moment."""

import json

import pytest
from typer.testing import CliRunner

from parcomp.cli.app import app
from tests.models import tiny_config

VOCAB, HIDDEN = 248_320, 4096


@pytest.mark.slow
def test_the_largest_buffer_is_bounded_counted_and_named(tmp_path):
    heads = {"num_attention_heads": 32, "head_dim": 128}
    tiny_config(hidden=HIDDEN, vocab_size=VOCAB, tie_word_embeddings=False, **heads).save_pretrained(tmp_path)
    line = ["explain", str(tmp_path), *("--shard", "64", "--nodes", "8", "--batch", "1", "--seq-len", "512")]
    text, data = (CliRunner().invoke(app, [*line, *x], catch_exceptions=False) for x in ([], ["--json"]))
    assert text.exit_code == data.exit_code == 0
    report = json.loads(data.stdout)
    largest, whole = report["buffers"][0], 4 * VOCAB * HIDDEN
    assert "lm_head" in largest["name"] and "lm_head" in text.stdout
    assert whole <= largest["bytes"] < 1.001 * whole
    assert largest["bytes"] <= report["memory"]["buffers"] < report["peak_bytes"]
