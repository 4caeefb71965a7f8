"""The call that parcomp guesses for a transformers model is one that the model trains on."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoConfig

import parcomp
from parcomp.trace import huggingface
from parcomp.verify.shrink import shrink
from tests.lowering import lower
from tests.models import tiny
from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks


def build(name, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(shrink(AutoConfig.for_model(kind.config_class.model_type, use_cache=False, **options)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("T5Model", {}),
        ("ViTModel", {"num_channels": 1}),
        ("ViTForImageClassification", {}),
        ("ResNetForImageClassification", {"problem_type": "multi_label_classification"}),
        ("BertForMaskedLM", {}),
        ("BertForTokenClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("T5ForQuestionAnswering", {}),
    ],
)
def test_guessed_example_runs_and_gives_a_head_its_labels(name, options):
    model = build(name, **options)
    output = model(**huggingface.guessed_example(model, 2, 8))
    assert ("loss" in output) == ("For" in name)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertModel"])
def test_nothing_is_guessed_where_the_example_is_complete(name):
    assert huggingface.guessed_example(build(name), 2, 8) is None


@on_ranks(1)
def test_model_compiled_on_a_guess_matches_at_another_size():
    model = build("ViTForImageClassification")
    trial = Trial(model, example=huggingface.guessed_example(model, 2, 8))
    batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    trial.check(lambda model, rank: backward_through(model(**batch)[0]))


def test_layers_that_share_a_module_are_still_layers():
    model = tiny()
    model.model.layers[1].mlp.act_fn = model.model.layers[0].mlp.act_fn
    assert [step.layer for step in lower(model).program.steps] == [None, 1, 2, None]


class DefinesItsOutput(nn.Linear):
    """As does a forward that is the first to import a module of transformers."""

    def forward(self, x):
        @dataclasses.dataclass
        class Output(transformers.utils.ModelOutput):
            logits: torch.Tensor | None = None
            hidden: torch.Tensor | None = None

        return Output(logits=super().forward(x), hidden=x * 2)


def test_an_output_class_that_is_defined_during_the_trace_is_returned():
    unmodified, x = DefinesItsOutput(4, 4), torch.randn(3, 4)
    model = parcomp.compile(copy.deepcopy(unmodified), parcomp.Plan(precision="fp32"))
    torch.testing.assert_close(model(x).logits.cpu(), unmodified(x).logits)
    # With a class of ours in this set, the cache would serve no later test's transformers model.
    known = transformers.utils.generic._registered_model_output_types
    known -= {kind for kind in known if kind.__module__ == __name__}
