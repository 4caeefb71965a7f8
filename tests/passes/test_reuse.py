"""Kernels write over a value only where nothing reads it afterwards, and recompute some in passing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from tests.lowering import lower, source
from tests.models import tiny
from tests.oracle import compare, compare_gradients, gradients

SAVINGS = ("overwrite=True", "add_to_input=", "_and_output(", "linear_gated(", "linear_gated_backward")


def counts(code, function):
    body = code.split(f"def {function}(")[1].split("def ")[0]
    return [body.count(saving) for saving in SAVINGS]


@pytest.mark.parametrize(
    ("recompute", "forward", "backward"),
    [
        ("none", [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]),
        ("auto", [1, 1, 0, 0, 0], [1, 0, 3, 0, 0]),
        ("full", [2, 1, 0, 1, 0], [2, 1, 1, 0, 1]),
    ],
)
def test_a_llama_layer_gets_each_saving(recompute, forward, backward):
    code = source(lower(tiny(), recompute=recompute))
    assert (counts(code, "layer_forward"), counts(code, "layer_backward")) == (forward, backward)


def gate(packed):
    first, second = packed.chunk(2, -1)
    return F.silu(first) * second


def norm(m, x, eps=1e-3):
    return F.rms_norm(x, (8,), m.scale, eps)


def residual_read_later(m, x):
    h = m.a(x)
    return (m.b(x) + h) * norm(m, h)


def residual_with_a_live_view(m, x):
    h = m.a(x)
    half = h[..., :4]
    return (m.b(x.sin()) + h)[..., 4:] + half


def residual_returned(m, x):
    h = m.a(x)
    return h, m.b(x.sin()) + h


def residual_is_the_gemms_input(m, x):
    h = m.a(x)
    return m.b(h) + h


def residual_is_the_callers(m, x):
    return norm(m, m.a(x.sin()) + x)


def residual_kept_for_backward(m, x):
    h = m.a(x)
    return m.b(norm(m, h)) + h


def gate_returned(m, x):
    packed = m.wide(x)
    return packed, m.a(gate(packed))


def gate_read_later_in_backward(m, x):
    packed = m.wide(x)
    return m.narrow(packed) * m.a(gate(packed))


def gates_that_need_each_others_output(m, x):
    return m.a(gate(m.wide(x))) * m.b(gate(m.wide(x.sin())))


def one_gate_twice(m, x):
    packed = m.wide(x)
    return m.a(gate(packed)) + m.b(gate(packed))


def norms_apart_in_eps_alone(m, x):
    return m.a(norm(m, x, 1.0)), m.b(norm(m, x, 1e-3))


HAZARDS = [
    *(residual_read_later, residual_with_a_live_view, residual_returned, residual_is_the_gemms_input),
    *(residual_is_the_callers, residual_kept_for_backward, gate_returned, gate_read_later_in_backward),
    *(gates_that_need_each_others_output, one_gate_twice, norms_apart_in_eps_alone),
]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.wide, self.narrow = (
            nn.Linear(*sizes, bias=False) for sizes in ((8, 8), (8, 8), (8, 16), (16, 8))
        )
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        results = self.function(self, x)
        return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("recompute", ["auto", "full"])
@pytest.mark.parametrize("function", HAZARDS)
def test_no_value_is_overwritten_while_it_is_needed(function, recompute):
    torch.manual_seed(0)
    model = Applies(function)
    unmodified = copy.deepcopy(model)
    parcomp.compile(model, parcomp.Plan(precision="fp32", recompute=recompute))
    seen = []
    for side in (model, unmodified):
        x = torch.linspace(-2, 3, 120).view(3, 5, 8).cos().requires_grad_()
        outputs = side(x)
        sum(output.square().sum() for output in outputs).backward()
        seen.append({"x": x, "x.grad": x.grad, **dict(enumerate(outputs))})
    compare("values", *seen)
    compare_gradients(gradients(model), gradients(unmodified))


def test_a_gradient_that_bypasses_an_unused_norm_gives_its_weight_none():
    def two_outputs(m, x):
        h = m.a(x)
        return norm(m, h), h.sin()

    for function in (two_outputs, lambda m, x: ((h := m.a(x)).sin(), norm(m, h))[::-1]):
        model = parcomp.compile(Applies(function), parcomp.Plan(precision="fp32"))
        model(torch.ones(3, 5, 8))[1].sum().backward()
        assert model.scale.grad is None and model.a.weight.grad is not None
