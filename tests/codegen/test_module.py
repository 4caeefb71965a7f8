"""The generated module is short, is what runs, and holds a model's text only as text."""

import ast
import copy
import traceback

import pytest
import torch
from torch import nn

import parcomp
from tests.lowering import lower, source
from tests.models import tiny
from tests.oracle import compare_gradients, gradients


def test_code_does_not_grow_with_the_number_of_layers():
    short, long = (source(lower(tiny(layers=n))).splitlines() for n in (7, 11))
    assert len(short) == len(long)
    assert sum(line.lstrip().startswith("for i in range(") for line in long) == 2


def test_traceback_lands_in_the_generated_code():
    model = parcomp.compile(
        nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)), parcomp.Plan(precision="fp32")
    )
    if next(model.parameters()).is_cuda:
        pytest.skip("an index out of range ends the process's use of a GPU")
    with pytest.raises(IndexError) as caught:
        model(torch.tensor([1, 9]))
    (*_, line) = (f.line for f in traceback.extract_tb(caught.tb) if f.filename.startswith("<parcomp"))
    assert "embedding" in line
    assert line in model.generated_code


AWKWARD = [
    "a\nraise SystemExit #",
    "'''\"\"\"\\",
    "torch",
    "class",
    "grad_hidden",
    "7",
    "é\r\u2028",
    "layer_forward",
    "w",
]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(3, 3) for name in AWKWARD}) for _ in range(2)
        )
        self.offsets = nn.Module()
        for name in AWKWARD:
            self.offsets.register_buffer(name, torch.randn(3))

    def forward(self, **inputs):
        x = sum(inputs.values())
        for layer in self.layers:
            for name, linear in layer.items():
                x = linear(x + getattr(self.offsets, name)).tanh() + x
        return {name: x * i for i, name in enumerate(AWKWARD)}


Awkward.__name__ = "Awkward coding: none\nraise SystemExit"


def test_names_from_the_model_stay_text():
    torch.manual_seed(0)
    model = Awkward()
    unmodified = copy.deepcopy(model)
    parcomp.compile(model, parcomp.Plan(precision="fp32"))
    inputs = {name: torch.randn(2, 3) for name in AWKWARD}
    for each in (model, unmodified):
        sum(each(**inputs).values()).sum().backward()
    compare_gradients(gradients(model), gradients(unmodified))
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(model.generated_code.encode())))


TEXT = "".join(AWKWARD) + "{0}</script>[/b]\t"


@torch.library.custom_op("parcomp_tests::keep_if_spelt", mutates_args=())
def keep_if_spelt(x: torch.Tensor, text: str, *, named: str) -> torch.Tensor:
    return x * (text == named == TEXT)


keep_if_spelt.register_fake(lambda x, text, *, named: torch.empty_like(x))


class Spelling(nn.Linear):
    def forward(self, x):
        return super().forward(keep_if_spelt(x, TEXT, named=TEXT))


def test_an_operator_gets_its_text_as_it_was_given():
    model, x = Spelling(3, 3), torch.randn(2, 3)
    wanted = nn.functional.linear(x, model.weight, model.bias)
    torch.testing.assert_close(parcomp.compile(model, parcomp.Plan(precision="fp32"))(x).cpu(), wanted)
