"""A shrunk config makes a small model that runs, and keeps what could make a plan go wrong."""

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
)

from parcomp.verify.shrink import VOCABULARY, shrink

DECODERS = [
    "llama",
    "gpt2",
    "gpt_neox",
    "falcon",
    "phi",
    "gemma2",
    "gemma3",
    "mixtral",
    "deepseek_v3",
    "bamba",
]
MODELS = [(AutoModelForCausalLM, family) for family in DECODERS]
MODELS += [(AutoModelForSeq2SeqLM, family) for family in ("t5", "bart")]
MODELS += [(AutoModelForImageClassification, family) for family in ("vit", "resnet", "swin")]


@pytest.mark.parametrize(("auto", "family"), MODELS)
def test_model_is_small_and_has_nothing_random(auto, family):
    config = shrink(AutoConfig.for_model(family, decoder_start_token_id=0, use_cache=False))
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 1_300_000
    model = auto.from_config(config).train()
    if auto is AutoModelForImageClassification:
        side = getattr(config, "image_size", 32)
        batch = {"pixel_values": torch.randn(3, 3, side, side), "labels": torch.tensor([0, 1, 1])}
    else:
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(VOCABULARY, (3, 13)))
    assert torch.equal(model(**batch).loss, model(**batch).loss)


@pytest.mark.parametrize(
    ("heads", "expected"),
    [((16, 4), (16, 4)), ((14, 2), (14, 2)), ((64, 8), (16, 8)), ((40, 40), (8, 8)), ((71, 1), (13, 1))],
)
def test_head_counts_are_kept_or_divide_as_before(heads, expected):
    sizes = {"hidden_size": 64 * heads[0], "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    config = shrink(AutoConfig.for_model("llama", **sizes))
    assert (config.num_attention_heads, config.num_key_value_heads) == expected
    assert config.hidden_size == config.num_attention_heads * config.head_dim


def test_each_kind_of_layer_is_kept():
    gemma = shrink(AutoConfig.for_model("gemma3_text"))
    assert gemma.layer_types == ["sliding_attention", "full_attention"]
    assert gemma.sliding_window < 11
    deepseek = shrink(AutoConfig.for_model("deepseek_v3"))
    assert (deepseek.first_k_dense_replace, deepseek.num_hidden_layers) == (1, 2)
    assert shrink(AutoConfig.for_model("qwen3_moe", mlp_only_layers=[7])).mlp_only_layers == [1]


def test_options_survive_and_the_original_is_untouched():
    options = {"tie_word_embeddings": True, "attention_bias": True, "attn_logit_softcapping": 7.0}
    original = AutoConfig.for_model("gemma2", eos_token_id=[1, 200_000], pad_token_id=200_000, **options)
    before = original.to_dict()
    config = shrink(original)
    assert original.to_dict() == before
    assert {name: getattr(config, name) for name in options} == options
    assert config.eos_token_id == [1, config.pad_token_id]
    assert config.pad_token_id < config.vocab_size
