"""State that a model holds is followed where it changes between calls, and refused where forward does."""

import itertools
import random
from collections import deque
from functools import partial

import numpy
import pytest
import torch
from torch import nn

import parcomp
from tests.trace.steps import check, compiled


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Buffer(torch.randn(8)), 2.0

    def forward(self, x):
        return x * self.table * (self.gain if self.training else 5)


class Schedule:
    def __init__(self):
        self._step = 1

    def value(self):
        return 1 / self._step

    def advance(self):
        self._step += 1
        return self.value()


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


def of_own_class(model):
    class Counts(nn.Module):
        gain = 1.0

    return Counts()


def double(holder, name):
    setattr(holder, name, getattr(holder, name) * 2)
    return 1


def tied(model):
    model.twin = nn.Buffer(torch.empty(8))
    model.twin = model.mean


def times(model, x):
    return x * model.held


def applied(model, x):
    return model.held(x)


def times_gain(model, x):
    return x * model.held.gain


UNREGISTERED = lambda m: [Scale()], lambda m, x: m.held[0](x)
CHANGES = {
    "through data": (lambda m: torch.randn(8), times, lambda m: m.held.data.mul_(2)),
    "data assigned": (lambda m: torch.randn(8), times, lambda m: double(m.held, "data")),
    "through numpy": (lambda m: torch.randn(8), times, lambda m: m.held.numpy().fill(3)),
    "item": (lambda m: torch.tensor(2.0), lambda m, x: x * m.held.item(), lambda m: m.held.data.add_(1)),
    "large tensor": (lambda m: torch.randn(5000), lambda m, x: x * m.held[:8], lambda m: m.held.data.mul_(2)),
    "unregistered buffer": (*UNREGISTERED, lambda m: m.held[0].table.mul_(2)),
    "unregistered mode": (*UNREGISTERED, lambda m: m.held[0].eval()),
    "unregistered attribute": (*UNREGISTERED, lambda m: double(m.held[0], "gain")),
    "private field": (lambda m: Schedule(), lambda m, x: x * m.held.value(), lambda m: m.held.advance()),
    "method": (lambda m: Schedule().value, lambda m, x: x * m.held(), lambda m: m.held.__self__.advance()),
    "slot": (lambda m: Slotted(), times_gain, lambda m: double(m.held, "gain")),
    "partial": (lambda m: partial(torch.mul, other=2), applied, lambda m: m.held.keywords.update(other=3)),
    "deque": (lambda m: deque([1.0]), lambda m, x: x * sum(m.held), lambda m: m.held.append(0.5)),
    "class attribute": (of_own_class, times_gain, lambda m: double(type(m.held), "gain")),
    "class": (lambda m: nn.Sigmoid(), applied, lambda m: setattr(m.held, "__class__", nn.Tanh)),
    "buffers untied": (tied, lambda m, x: x * m.mean + m.twin, lambda m: double(m, "twin")),
}


@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_followed(case):
    check(*case)


def test_a_literal_is_not_taken_for_an_attribute():
    check(
        lambda m: setattr(m, "constant", torch.tensor(2.0)), lambda m, x: x * torch.tensor(3.0) + m.constant
    )


def test_the_default_dtype_is_followed():
    model, x = compiled(lambda m: None, lambda m, x: x * torch.ones(8)), torch.randn(2, 3, 8)
    assert model(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert model(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_forward_cannot_depend_on_needs_no_new_trace():
    model = compiled(lambda m: (random.Random(0), Schedule().value, m.linear, torch.ones(8)), lambda m, x: x)
    for _ in range(3):
        model(torch.randn(2, 3, 8)).sum().backward()
        model.held[0].random()
    assert model.forward._traces == 1


def swapping(model, x):
    model.held[0], model.held[1] = model.held[1], model.held[0]
    return x * model.held[0]


def hooking(model, x):
    model.linear.register_forward_hook(lambda module, args, output: output * 2)
    return x


EFFECTS = {
    "unregistered attribute": (lambda m: [Scale()], lambda m, x: x * double(m.held[0], "gain")),
    "private field": (lambda m: Schedule(), lambda m, x: x * m.held.advance()),
    "deque": (lambda m: deque([1, 2]), lambda m, x: x * m.held.pop()),
    "iterator": (lambda m: itertools.count(1), lambda m, x: x * next(m.held)),
    "Python's generator": (lambda m: random.Random(0), lambda m, x: x * m.held.random()),
    "numpy's generator": (lambda m: numpy.random.default_rng(0), lambda m, x: x * m.held.random()),
    "numpy's older generator": (lambda m: numpy.random.RandomState(0), lambda m, x: x * m.held.rand()),
    "class attribute": (of_own_class, lambda m, x: x * double(type(m.held), "gain")),
    "parameters": (lambda m: nn.ParameterList([torch.randn(8), torch.randn(8)]), swapping),
    "hooks": (lambda m: None, hooking),
}


@pytest.mark.parametrize("case", EFFECTS.values(), ids=EFFECTS)
def test_a_change_inside_forward_is_refused(case):
    with pytest.raises(parcomp.TraceError, match="during forward"):
        compiled(*case)(torch.randn(2, 3, 8))
