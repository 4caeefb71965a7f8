"""`parcomp checkpoint inspect` and `parcomp checkpoint export`, from the outside."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import parcomp
from parcomp.cli.app import app
from tests.checkpoint import runs
from tests.checkpoint.test_format import VERSION_1
from tests.models import tiny, tokens, with_lora
from tests.public_keys import pinned
from tests.ranks import on_ranks


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, code=0):
    done = CliRunner().invoke(app, f"checkpoint {line}", catch_exceptions=False)
    assert done.exit_code == code, done.stderr
    return done


def logits(model):
    return model.eval()(tokens(0)["input_ids"]).logits


def test_inspect_says_what_the_latest_checkpoint_holds():
    shutil.copytree(VERSION_1, "run/step-3")
    found = pinned("checkpoint inspect", json.loads(run("inspect run --json --verify --tensors").stdout))
    assert (found["path"], found["world_size"], found["whole"], found["verified"]) == (
        "run/step-3",
        2,
        True,
        True,
    )
    model, data = found["entries"]["model"], found["entries"]["data"]
    assert (model["parameters"], model["plan"]["shard"], data["differs_between_ranks"]) == (56, 2, True)
    assert found["tensors"]["model.0.weight"] == {"dtype": "float32", "shape": [7, 5]}
    text = run("inspect run/step-3").stdout
    assert "Sequential, 56 parameters, shard=2" in text and "'step': 3" in text and "--verify" in text


def test_damage_is_a_failed_check_and_no_checkpoint_is_bad_input(tmp_path):
    parcomp.save("saved", runs.small())
    (file,) = tmp_path.glob("saved/*/rank-*")
    data = bytearray(file.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    file.write_bytes(data)
    run("inspect saved")
    found = json.loads(run("inspect saved --verify --json", 1).stdout)
    assert pinned("checkpoint inspect (damaged)", found)["whole"] is False
    assert "is damaged" in run("export saved -o out", 2).stderr and not (tmp_path / "out").exists()
    file.write_bytes(data[:-1])
    assert "was saved with" in run("inspect saved", 1).stderr
    assert "does not exist" in run("inspect absent", 2).stderr


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {}), ("gpt2", {})]
)
def test_transformers_loads_the_export(tmp_path, family, options):
    model = tiny(family, **options)
    model.generation_config.max_new_tokens = 17
    parcomp.save("saved", {"model": model, "step": 1})
    found = json.loads(run("export saved -o out --max-shard-size 100KB --json").stdout)
    assert pinned("checkpoint export", found)["key"] == "model"
    loaded, notes = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(notes.values()) and len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert logits(loaded).equal(logits(model)) and loaded.generation_config.max_new_tokens == 17
    assert loaded.num_parameters() == model.num_parameters()


@on_ranks(2)
def save_adapters(path):
    parcomp.save(path, {"model": parcomp.compile(with_lora(tiny(hidden=32, layers=1)))})


def test_peft_loads_the_adapters_of_a_sharded_model(request, tmp_path):
    from peft import PeftModel

    save_adapters(request, path=tmp_path / "saved")
    assert "adapter default" in run("inspect saved").stdout
    run("export saved -o out")
    assert all("lora_" in name for name in load_file("out/adapter_model.safetensors"))
    loaded = PeftModel.from_pretrained(with_lora(tiny(hidden=32, layers=1)).unload(), "out")
    assert logits(loaded).equal(logits(with_lora(tiny(hidden=32, layers=1))))


def test_export_takes_a_key_and_a_dtype_and_any_module():
    critic = runs.small()["model"]
    parcomp.save("saved", {"policy": tiny(), "critic": critic})
    assert "policy, critic. Choose one with --key" in run("export saved -o out", 2).stderr
    assert "int8" in run("export saved -o out --key policy --dtype int8", 2).stderr
    run("export saved -o out --key policy --dtype bfloat16")
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    run("export saved -o plain --key critic")
    runs.assert_same(load_file("plain/model.safetensors"), critic.state_dict())
    run("export saved -o plain --key critic --dtype bfloat16")
    narrowed = {name: p.detach().bfloat16() for name, p in critic.named_parameters()}
    runs.assert_same(load_file("plain/model.safetensors"), critic.state_dict() | narrowed)
    parcomp.save("saved", {"step": 1})
    assert "holds no module" in run("export saved -o out", 2).stderr
