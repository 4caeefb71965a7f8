"""A parameter or buffer that a model reaches other than through its module is refused, and never stale."""

import copy
import functools
import types

import pytest
import torch
from torch import nn

import parcomp
from tests.oracle import Trial
from tests.ranks import on_ranks

X = torch.linspace(-1, 1, 12).view(3, 4)
STALE = "would get no gradient and keep its present value"

# How each keeps a tensor, and gets it back.
HOLDERS = {
    "tuple": (lambda w: (w,), lambda held: held[0]),
    "nested lists": (lambda w: [[w]], lambda held: held[0][0]),
    "object": (lambda w: types.SimpleNamespace(w=w), lambda held: held.w),
    "partial": (lambda w: functools.partial(torch.mul, w), lambda held: held(1.0)),
    "closure": (lambda w: lambda: w, lambda held: held()),
}
VIEW = (lambda w: w.detach()[:], lambda held: held)


class Aliased(nn.Module):
    def __init__(self, keep, get, kind="trained"):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)
        if kind == "buffer":
            self.register_buffer("scale", torch.randn(4))
        else:
            self.scale = nn.Parameter(torch.randn(4), requires_grad=kind == "trained")
        self.held, self.get = keep(self.scale), get

    def forward(self, x, aliased=True):
        return (self.linear(x) * (self.get(self.held) if aliased else 2) + self.scale).square().mean()


@pytest.mark.parametrize("kind", ["trained", "frozen", "buffer"])
@on_ranks(1)
def test_a_call_that_reads_the_tensor_from_before_compile_is_refused(kind):
    for keep, get in (*HOLDERS.values(), *[VIEW] * (kind != "buffer")):
        model = parcomp.compile(Aliased(keep, get, kind))
        with pytest.raises(parcomp.TraceError, match=STALE):
            model(X)


@on_ranks(1)
def test_an_example_that_reads_a_parameter_past_its_module_is_refused():
    for keep, get in (HOLDERS["closure"], VIEW):
        with pytest.raises(parcomp.TraceError, match=STALE):
            parcomp.compile(Aliased(keep, get), example=(X,))
    model = Aliased(lambda w: None, None)
    model.get = lambda _: model.linear(torch.ones(4))
    with pytest.raises(parcomp.TraceError, match=STALE):
        parcomp.compile(model, example=(X,))


class Hides(nn.Linear):
    """A list keeps a module from being registered, as is done with a teacher."""

    def __init__(self, use):
        super().__init__(4, 4)
        self.hidden, self.own, self.use = [nn.Linear(4, 4)], [self.weight], use

    def forward(self, x):
        return self.use(self, super().forward(x)).sum()


@pytest.mark.parametrize("trained", [True, False])
def test_a_module_that_is_not_registered_is_refused_at_its_line(trained):
    model = Hides(lambda m, x: m.hidden[0](x))
    model.hidden[0].requires_grad_(trained)
    with pytest.raises(parcomp.TraceError, match=rf"{STALE}.*\n.*test_aliases\.py:\d+"):
        parcomp.compile(model, example=(X,))


def test_a_parameter_that_is_read_from_a_list_is_refused():
    with pytest.raises(parcomp.TraceError, match=r"through a list|a copy of a parameter"):
        parcomp.compile(Hides(lambda m, x: x @ m.own[0]), example=(X,))


def test_only_the_shape_of_one_may_be_read():
    model = Hides(lambda m, x: x * m.hidden[0].weight.shape[0])
    Trial(model).check(lambda model, rank: model(X).backward())


@on_ranks(1)
def test_an_alias_that_no_call_reads_does_no_harm():
    trial = Trial(Aliased(*HOLDERS["tuple"]))
    trial.check(lambda model, rank: model(X, aliased=False).backward())
    (old,) = trial.model.held
    assert copy.deepcopy(old) is not old


@on_ranks(1)
def test_a_second_name_in_the_module_is_a_tie():
    Trial(Aliased(lambda w: w, lambda held: held)).train(*[lambda model, rank: model(X).backward()] * 2)
