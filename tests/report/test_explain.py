"""`parcomp.explain` takes a model as it finds it, leaves it so, and says what it assumed."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

import parcomp
from parcomp import ParcompError, Plan, PlanError
from parcomp.report import inquiry
from tests.models import on_meta
from tests.report.factories import HOSTILE, stack


def figures(report):
    return report.to_dict() | {"notes": None}


def test_a_model_with_weights_in_eval_mode_is_priced_for_training_and_left_as_it_was():
    model, example = stack(dropout=0.5)
    training = parcomp.explain(model, Plan(), example=example)
    before = {name: (p, p.clone()) for name, p in model.named_parameters()}
    attributes, seeds = set(vars(model)), torch.get_rng_state()
    with torch.inference_mode():
        found = parcomp.explain(model.eval(), Plan(), example=example)
    assert figures(found) == figures(training) and "eval mode" in found.notes[0] and not training.notes
    assert not any(module.training for module in model.modules()) and set(vars(model)) == attributes
    assert all(p is before[n][0] and torch.equal(p, before[n][1]) for n, p in model.named_parameters())
    assert torch.equal(seeds, torch.get_rng_state()) and not dist.is_initialized()


def explain_before_and_after_compile():
    model, example = stack()
    before = parcomp.explain(model, Plan(shard=4), example=example)
    parcomp.compile(model, Plan(shard=2), example=example)
    after = parcomp.explain(model, Plan(shard=4), example=example)
    model(*example).backward()
    return before == after, model.plan.shard


@pytest.mark.slow
def test_a_compiled_model_is_explained_under_another_plan_and_still_runs(ranks):
    assert ranks.run(2, explain_before_and_after_compile) == [(True, 2)] * 2


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr(inquiry.Study, "offline", lambda *_: mock.Mock(**{"example.stretches": (True, True)}))


@pytest.mark.parametrize(
    ("positions", "given", "sizes", "said"),
    [
        (131072, {}, (1, 4096), ["assuming batch=1 and seq_len=4096"]),
        (512, {"batch": 3}, (3, 512), ["assuming seq_len=512"]),
        (512, {"seq_len": 9000, "global_tokens": 72000}, (None, 9000), []),
    ],
)
def test_sizes_that_are_missing_are_assumed_openly(untraced, positions, given, sizes, said):
    found = inquiry.inquire(on_meta(max_position_embeddings=positions), Plan(**given))
    assert (found.asked.batch, found.asked.seq_len) == sizes
    assert all(words in note for words, note in zip(said, found.notes, strict=True))


def test_a_length_beyond_a_learned_position_table_is_noted(untraced):
    model = on_meta("gpt2")
    assert not inquiry.inquire(model, Plan(batch=1, seq_len=128)).notes
    (note,) = inquiry.inquire(model, Plan(batch=1, seq_len=129)).notes
    assert "128 positions that transformer.wpe has learned" in note


@pytest.mark.slow
def test_an_image_model_is_priced_at_its_configs_size():
    config = ViTConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=48)
    found = parcomp.explain(ViTForImageClassification(config), Plan(batch=5))
    assert found.inputs == {"pixel_values": (5, 3, 48, 48), "labels": (5,)}
    assert "pixel_values with rows of [3, 48, 48]" in found.notes[0]


def test_a_models_names_stay_text():
    model, example = stack()
    found = parcomp.explain(model, Plan(), example=example)
    assert f"{HOSTILE}.weight" in [weight.name for weight in found.weights]
    assert "[bold]head[/x]\\x1b[2J\\n.weight" in str(found) and "\x1b" not in str(found)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("llama2-7b", Plan()), ParcompError, "explain takes a torch.nn.Module, not a str"),
        ((nn.Linear(2, 2), {"shard": 2}), PlanError, "plan is a dict"),
        ((nn.Linear(2, 2), Plan()), PlanError, "example="),
        ((nn.LazyLinear(2), Plan()), ParcompError, "lazy module"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        parcomp.explain(*arguments)
