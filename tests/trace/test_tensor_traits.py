"""A call is refused where it depends on a trait that compile's tensors, or a trace's, would lack."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import parcomp
from tests.trace.steps import check, compiled


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + result if func is torch.mul else result


def times(model, x):
    return torch.mul(x, model.held)


def marked(tensor):
    tensor.gain = 3.0
    return tensor


def times_mark(model, x):
    return x * getattr(model.held, "gain", 1)


def closing_over_a_view(model):
    view = model.linear.bias.detach()
    return lambda: view


TRAITS = {
    "view of a buffer": (lambda m: m.mean[:], times, "reads mean through"),
    "listed view": (lambda m: [m.linear.bias.data], lambda m, x: x * m.held[0], "reads linear.bias through"),
    "view in a closure": (closing_over_a_view, lambda m, x: x * m.held(), "reads linear.bias through"),
    "view deep in an object": (
        lambda m: SimpleNamespace(rows=([m.linear.weight.detach()[0]],)),
        lambda m, x: x * m.held.rows[0][0],
        "reads linear.weight through",
    ),
    "parameter in a parameter": (
        lambda m: nn.Parameter(m.linear.weight.data.t()),
        lambda m, x: x @ m.held,
        "share memory",
    ),
    "buffer in a parameter": (lambda m: nn.Buffer(m.linear.weight.data[1]), times, "share memory"),
    "written buffer in a buffer": (
        lambda m: nn.Buffer(m.mean[:4]),
        lambda m, x: x * m.mean.add_(1) * m.held.sum(),
        "share memory",
    ),
    "buffer with a gradient": (
        lambda m: nn.Buffer(torch.randn(8, requires_grad=True)),
        times,
        "requires a gradient",
    ),
    "buffer of a subclass": (
        lambda m: m.register_buffer("own", torch.randn(8).as_subclass(Doubling)),
        lambda m, x: torch.mul(x, m.own),
        "__torch_function__",
    ),
    "mark on a parameter": (lambda m: marked(nn.Parameter(torch.randn(8))), times_mark, "'gain'"),
    "mark on a buffer": (lambda m: marked(nn.Buffer(torch.randn(8))), times_mark, "'gain'"),
}


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(("build", "body", "cause"), TRAITS.values(), ids=TRAITS)
def test_a_lost_trait_is_refused(build, body, cause, has_example):
    x = torch.randn(2, 3, 8)
    with pytest.raises(parcomp.TraceError, match=cause):
        compiled(build, body, (x,) if has_example else None)(x)


def averaging(model, x):
    model.average.data.mul_(0.5).add_(x.detach().mean((0, 1)))
    return x * model.average.data


def pieces(dim):
    return lambda m: nn.ParameterList([x.squeeze() for x in torch.randn(2, 8, 2).chunk(2, dim)])


HARMLESS = {
    "adjacent parameters": (pieces(0), lambda m, x: x * (m.held[0] * m.held[1]).sum(1)),
    "interleaved parameters": (pieces(2), lambda m, x: x * (m.held[0] * m.held[1]).sum(0)),
    "constant buffer in a buffer": (lambda m: nn.Buffer(m.mean.view(1, 8)), times),
    "average that began as a clone": (
        lambda m: m.register_buffer("average", m.linear.bias.clone()),
        averaging,
    ),
    "unread mark": (lambda m: marked(nn.Parameter(torch.randn(8))), times),
}


@pytest.mark.parametrize("case", HARMLESS.values(), ids=HARMLESS)
def test_a_trait_that_decides_nothing_is_no_obstacle(case):
    check(*case)


def test_a_buffer_that_is_given_a_gradient_later_is_refused():
    model, x = compiled(lambda m: nn.Buffer(torch.randn(8)), times), torch.randn(2, 3, 8)
    model(x)
    model.held = torch.randn(8, requires_grad=True) * 2
    with pytest.raises(parcomp.TraceError, match="held requires a gradient"):
        model(x)


def test_an_argument_that_overrides_functions_is_refused():
    with pytest.raises(parcomp.TraceError, match="'x', a Doubling"):
        compiled(lambda m: 2, times)(torch.randn(2, 3, 8).as_subclass(Doubling))
