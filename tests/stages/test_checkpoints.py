"""A run moves between plans with and without a pipeline, and its weights leave it whole."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import parcomp
from tests.checkpoint import runs
from tests.checkpoint.test_resharding import check_dropout_resumes
from tests.models import tiny, tokens
from tests.oracle import compare, weights
from tests.ranks import on_ranks
from tests.stages.test_language_models import slow


@pytest.mark.parametrize(
    ("world", "plan"), [(2, {"pp": 2}), pytest.param(4, {"pp": 2, "tp": 2}, marks=slow)], ids=str
)
@on_ranks()
def test_a_checkpoint_moves_to_a_plan_without_pp_and_back(tmp_path, world, plan):
    runs.check_moves_to_plain_shards_and_back(tmp_path, plan, tie_word_embeddings=True)


@slow
@on_ranks(2)
def test_dropout_resumes_bit_for_bit(tmp_path):
    got, want = check_dropout_resumes(tmp_path, pp=2)
    assert got == want


@slow
@on_ranks(4)
def test_an_export_loads_and_generates_as_the_plain_model(tmp_path):
    plain = tiny(tie_word_embeddings=True)
    parcomp.compile(tiny(tie_word_embeddings=True), parcomp.Plan(pp=2)).save_pretrained(tmp_path / "out")
    compare("weights", weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights(plain))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(plain.config)
    parcomp.compile(model, parcomp.Plan(pp=2), weights=tmp_path / "out")
    prompt, options = tokens(model.data_rank)["input_ids"], {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
