"""MODEL resolves to the right class and size."""

import json

import pytest

from parcomp import ParcompError
from parcomp.cli.models import resolve_model
from parcomp.cli.presets import PRESETS

PUBLISHED = {
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
    "llama3.2-1b": 1_235_814_400,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "gemma2-9b": 9_241_705_984,
    "gpt2-124m": 124_439_808,
    "gpt3-175b": 174_604_259_328,
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_published_size(name):
    model = resolve_model(name, print).on_meta()
    assert sum(parameter.numel() for parameter in model.parameters()) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        (
            {"model_type": "bert", "architectures": ["BertForTokenClassification"]},
            "BertForTokenClassification",
        ),
        ({"model_type": "bert"}, "BertForMaskedLM"),
        ({"model_type": "t5"}, "T5ForConditionalGeneration"),
        ({"model_type": "vit"}, "ViTForImageClassification"),
        ({"model_type": "llama", "architectures": ["pipeline"]}, "LlamaForCausalLM"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_or_file_gives_the_class_that_it_names(tmp_path, config, architecture, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
    for path in (tmp_path, tmp_path / "config.json"):
        assert resolve_model(str(path), print).architecture.__name__ == architecture


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shard = 2", "MODEL comes before PLAN_FILE"),
        ("[]", "no model_type"),
        ('{"model_type": "gpt2", "n_layer": 1, "n_layer": 2}', "'n_layer' is given twice"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "hidden_size": 64.0}', "hidden_size"),
        ('{"model_type": "llama", "rope_theta": "1e4"}', "rope_theta='1e4'"),
        ('{"model_type": "LLaMA"}', "the nearest is 'llama'"),
        (
            '{"model_type": "llama", "num_hidden_layer": 2}',
            "nearest is 'num_hidden_layers', which would be 32",
        ),
        ('{"model_type": "llava", "text_config": {"Vocab-Size": 9}}', "nearest is 'vocab_size'"),
        ('{"model_type": "llama",}', "no comma after the last item"),
        ('{"model_type": "qwen2", "num_hidden_layers": 1000000000}', "limit of 4,096 layers"),
        ('{"model_type": "resnet", "depths": [1, 5000]}', "limit of 4,096 layers"),
        ("", "is empty"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ParcompError, match=message):
        resolve_model(str(tmp_path), print)


def test_keys_that_no_code_reads_pass_and_a_near_miss_that_is_no_size_is_noted(tmp_path):
    strays = {"unsloth_version": "1", "eos_token_ids": [2], "tie_word_embedding": True, "n_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | strays))
    resolve_model(str(tmp_path), (notes := []).append)
    assert len(notes) == 2 and "'tie_word_embeddings', which stays False" in notes[1]


def test_only_the_config_of_a_hub_model_is_fetched(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 3}')
    files = {("someone/model", "config.json"): str(tmp_path / "config.json")}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    assert resolve_model("someone/model", print).config.n_layer == 3
    with pytest.raises(ParcompError, match="nearest preset is llama2-13b"):
        resolve_model("meta-llama/Llama-2-13b-hf", print)
