import pytest
import torch

from parcomp import kernels
from parcomp.errors import ParcompError
from tests.kernels.oracle import ACTIVATIONS, LAYOUTS, assert_rounds, plain_gated, with_gradients


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(2, 19, 48), (3, 2501), (2, 3, 1), (48,), (2, 0, 48)])
def test_packed_gate_matches_autograd(make, shape, activation):
    gate_up, grad = make(*shape[:-1], 2 * shape[-1], scale=2.0), make(*shape)
    y, (expected,) = with_gradients(lambda x: plain_gated(x, activation), (gate_up,), [grad])
    assert_rounds(kernels.gated(gate_up, activation), y, make.dtype)
    assert_rounds(kernels.gated_backward(grad, gate_up, activation), expected, make.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_separate_gate_matches_autograd(make, layout):
    gate, up, grad = make(2, 5, 48, layout=layout), make(2, 5, 48), make(2, 5, 48, layout=layout)
    y, grads = with_gradients(lambda g, u: ACTIVATIONS["silu"](g) * u, (gate, up), [grad])
    assert_rounds(kernels.gated_pair(gate, up, "silu"), y, make.dtype)
    for actual, expected in zip(kernels.gated_pair_backward(grad, gate, up, "silu"), grads, strict=True):
        assert_rounds(actual, expected, make.dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saturated_gates_are_fully_open_or_shut(make, activation):
    gate = torch.tensor([-1e4, -200, 200, 1e4], dtype=make.dtype, device=make.device).repeat(12)
    ones = torch.ones_like(gate)
    assert_rounds(kernels.gated_pair(gate, ones, activation), gate.float().relu(), make.dtype)
    assert_rounds(
        kernels.gated_pair_backward(ones, gate, ones, activation)[0], (gate > 0).float(), make.dtype
    )


def test_unknown_activation_is_refused(make):
    with pytest.raises(ParcompError, match="relu"):
        kernels.gated(make(2, 8), "relu")
    with pytest.raises(ParcompError, match="relu"):
        kernels.gated_backward(make(2, 4), make(2, 8), "relu")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("shape", [(2, 19, 48), (3, 2501), (2, 0, 48)])
def test_backward_also_gives_the_output_and_may_write_over_its_inputs(make, shape, overwrite):
    gate_up, grad = make(*shape[:-1], 2 * shape[-1], scale=2.0), make(*shape)
    y, (expected,) = with_gradients(lambda x: plain_gated(x, "silu"), (gate_up,), [grad])
    if overwrite:
        assert_rounds(kernels.gated_backward(grad, gate_up.clone(), "silu", True), expected, make.dtype)
        gate_up, grad = gate_up.clone(), grad.clone()
    got, got_y = kernels.gated_backward_and_output(grad, gate_up, "silu", overwrite)
    assert_rounds(got, expected, make.dtype)
    assert_rounds(got_y, y, make.dtype)
    assert (got is gate_up, got_y is grad) == (overwrite, overwrite)
