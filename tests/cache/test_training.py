"""An entry feeds a real run only if nothing of the user's took part in it. Any entry serves for pricing."""

import copy
import dataclasses
import enum

import pytest
import torch
import transformers
from torch import nn

import parcomp
from parcomp.cache import traces as entries
from tests.cache.tracing import traced
from tests.models import tiny, tokens, with_lora
from tests.training.watching import traces

SCALE = 2.0


class Subclass(nn.Linear):
    pass


class Task(enum.Enum):
    LM = 1


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def wrap(patch, holder, name):
    original = getattr(holder, name)
    patch.setattr(holder, name, lambda *args, **kwargs: original(*args, **kwargs))


PARTS = {
    "a subclass": lambda model, patch: model.append(Subclass(4, 4)),
    "a hook": lambda model, patch: model[0].register_forward_hook(lambda module, given, y: y * 2),
    "an Enum": lambda model, patch: setattr(model, "task", Task.LM),
    "a dataclass": lambda model, patch: setattr(model, "settings", [Settings()]),
    "a patched layer": lambda model, patch: wrap(patch, nn.Tanh, "forward"),
    "a patched function": lambda model, patch: wrap(patch, torch, "tanh"),
}


@pytest.mark.filterwarnings("ignore:the forward hook")
@pytest.mark.parametrize("part", PARTS)
def test_a_trace_with_a_part_of_the_users_serves_for_pricing_alone(part, monkeypatch):
    model = plain()
    PARTS[part](model, monkeypatch)
    assert [traced(model, to_run=to_run).hit for to_run in (True, False, True)] == [False, True, False]


def test_torchs_own_layers_serve_a_run_until_the_tracer_is_patched(monkeypatch):
    assert [traced(plain(), to_run=True).hit for _ in range(2)] == [False, True]
    wrap(monkeypatch, copy, "_reconstruct")
    assert not traced(plain(), to_run=True).hit


def test_a_users_operator_counts_though_no_python_of_theirs_is_held():
    library = torch.library.Library("parcomp_cache_tests", "DEF")
    library.define("scaled(Tensor x) -> Tensor")
    library.impl("scaled", lambda x: x * SCALE, "CompositeImplicitAutograd")
    model = plain()
    model[1].forward = torch.ops.parcomp_cache_tests.scaled.default
    assert [traced(model, to_run=to_run).hit for to_run in (True, False, True)] == [False, True, False]


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE


@pytest.mark.parametrize("training", [True, False])
def test_a_stale_trace_that_is_priced_is_not_the_one_that_trains(training, monkeypatch):
    """compile plans with a Study of its own trace, or in eval mode with one that traces for itself."""
    x, plan = torch.ones(2, 4), parcomp.Plan(precision="fp32", memory="1GiB", batch=4)
    parcomp.compile(Scaled(4, 4).train(training), plan, example=(x,))(x)
    monkeypatch.setattr(entries, "still_hold", lambda *_: None)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert traced(Scaled(4, 4), x).hit

    model = parcomp.compile(Scaled(4, 4).train(training), plan, example=(x,))
    model.train()(x).sum().backward()
    assert parcomp.full(model.bias.grad).tolist() == [6.0] * 4


def test_explain_reuses_the_trace_of_a_users_model():
    def count():
        with traces() as capture:
            parcomp.explain(Scaled(4, 4), parcomp.Plan(), example=(torch.ones(2, 4),))
        return capture.call_count

    assert [count(), count()] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["LoRA", "Llama"])
def test_compile_reuses_the_trace_of_a_librarys_model(adapt):
    def count():
        model = adapt(tiny("llama", num_hidden_layers=1))
        with traces() as capture:
            parcomp.compile(model, parcomp.Plan(precision="fp32"), example=tokens(0))
        return capture.call_count

    assert [count(), count()] == [1, 0]


@pytest.mark.slow
def test_a_registered_attention_function_is_the_users(monkeypatch):
    def attention(module, query, key, value, mask, **options):
        return query.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", attention)
    model = tiny("llama", num_hidden_layers=1, attn_implementation="own")
    hits = [traced(model, to_run=to_run, **tokens(0)).hit for to_run in (True, False, True)]
    assert hits == [False, True, False]
