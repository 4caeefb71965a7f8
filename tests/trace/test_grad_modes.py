"""Gradients are on and off where they are in eager PyTorch, however the regions nest."""

import pytest
import torch

import parcomp
from tests.ir.bodies import check


def no_grad_where_autocast_is_off(m, h, x):
    with torch.autocast("cpu", enabled=False):
        scores = h.float().softmax(-1)
        with torch.no_grad():
            load = scores.mean((0, 1))
        return scores * load


def no_grad_inside_inference_mode(m, h, x):
    with torch.inference_mode(), torch.no_grad():
        level = h.mean()
    return h * h + level


def inference_mode_off_inside_no_grad(m, h, x):
    with torch.no_grad():
        with torch.inference_mode(False):
            live = h.sin()
        fixed = h.cos()
    return h * live * fixed


@pytest.mark.parametrize(
    "body", [no_grad_where_autocast_is_off, no_grad_inside_inference_mode, inference_mode_off_inside_no_grad]
)
def test_nested_regions_give_eager_gradients(body):
    check(body)


def test_autocast_that_is_turned_on_where_it_was_off_is_refused():
    def body(m, h, x):
        with torch.autocast("cpu", enabled=False), torch.autocast("cpu"):
            return m.linear(h).float()

    with pytest.raises(parcomp.TraceError, match="turns autocast on"):
        check(body)


DERIVATIVES = {
    "torch.func": lambda h: torch.func.grad(lambda x: x.sin().sum())(h),
    "torch.autograd.functional": lambda h: torch.autograd.functional.vjp(torch.sin, h, h)[1],
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_inside_forward_is_refused(name):
    with pytest.raises(parcomp.TraceError, match="takes a derivative inside forward"):
        check(lambda m, h, x: h + DERIVATIVES[name](h))
