"""What would change eager's backward, and leaves no mark in a graph, is refused."""

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import parcomp
from tests.ir.bodies import check


def inside(context):
    def body(m, h, x):
        with context():
            return h * h.sin()

    return body


def rounding():
    return saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)


def before(action):
    return lambda m, h, x: (action(m, h), h.sin())[1]


REFUSED = {
    "grad_fn.register_prehook": before(lambda m, h: h.grad_fn.register_prehook(lambda g: (-g[0],))),
    "grad_fn.register_hook": before(lambda m, h: h.grad_fn.register_hook(print)),
    "grad_fn.next_functions": before(lambda m, h: h.grad_fn.next_functions),
    "hook on a tensor": before(lambda m, h: m.linear.bias.register_post_accumulate_grad_hook(print)),
    "saved_tensors_hooks": inside(rounding),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_hook_is_refused(cause):
    with pytest.raises(parcomp.TraceError, match=cause):
        check(REFUSED[cause])


@pytest.mark.parametrize(
    "body",
    [
        inside(save_on_cpu),
        lambda m, h, x: checkpoint(m.linear, h, use_reentrant=False),
        lambda m, h, x: h * (2 if h.grad_fn is None else 3) + (5 if x.grad_fn is None else 7),
    ],
    ids=["save_on_cpu", "checkpoint", "asking for grad_fn"],
)
def test_what_changes_no_gradient_is_traced(body):
    check(body)
