"""The kernels of fused chains on just over 2**31 elements, where a 32-bit offset would wrap."""

import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import ACTIVATIONS, assert_rounds, plain_gated, plain_rms_norm, with_gradients
from tests.kernels.test_large import BF16, LAST, huge, randn, seed_and_free  # noqa: F401
from tests.kernels.test_norm_rotary import plain_norm_rotary

pytestmark = pytest.mark.gpu


def zeros_before_the_last_rows(*shape):
    """So that a sum over rows must come from those."""
    grad = torch.zeros(shape, device="cuda", dtype=BF16)
    grad[LAST].normal_()
    return grad


def test_activation_and_dropout_reach_the_last_rows():
    x = huge(1600)
    grad = zeros_before_the_last_rows(*x.shape)
    y, (dx,) = with_gradients(ACTIVATIONS["gelu_tanh"], (x[LAST],), [grad[LAST]])
    assert_rounds(kernels.activation(x, "gelu_tanh")[LAST], y, BF16)
    got_dx, db, got_y = kernels.activation_backward_and_output(grad, x, "gelu_tanh", True)
    for actual, expected in ((got_dx[LAST], dx), (db, dx.sum(0)), (got_y[LAST], y)):
        assert_rounds(actual, expected, BF16)
    del got_dx, got_y, actual
    added, kept = kernels.dropout_add(x, grad, 0.5)
    assert_rounds(added[LAST], grad[LAST] + 2 * x[LAST].float() * kept[LAST], BF16)
    assert torch.equal(kernels.dropout_backward(x, kept, 0.5, True)[0][LAST], 2 * x[LAST] * kept[LAST])


def test_norm_rotary_reaches_the_last_rows():
    qkv, others = huge(16, 32 * 128), (randn(128), randn(128), randn(1, 16, 128), randn(1, 16, 128))
    grads = [zeros_before_the_last_rows(len(qkv), 16, heads, 128) for heads in (16, 8, 8)]
    parts, expected = with_gradients(
        lambda *x: plain_norm_rotary(*x, *others[2:], 16, 8, 1e-5, 0.0),
        (qkv[LAST], *others[:2]),
        [grad[LAST] for grad in grads],
    )
    for actual, wanted in zip(kernels.norm_rotary(qkv, *others, 16, 8, 1e-5), parts[:2], strict=True):
        assert_rounds(actual[LAST], wanted, BF16)
    dqkv, *of_weights = kernels.norm_rotary_backward(*grads, qkv, *others, 1e-5, 0.0, True)
    for actual, wanted in zip((dqkv[LAST], *of_weights), expected, strict=True):
        assert_rounds(actual, wanted, BF16)


def test_embedding_gradient_reaches_the_last_rows():
    size, grad = 2**31 // 4096 + 16, randn(8, 4096)
    tokens = torch.arange(size - 8, size, device="cuda")
    assert torch.equal(kernels.embedding_grad(grad, tokens, size)[LAST], grad)


def test_norm_with_a_residual_reaches_the_last_rows():
    x, residual, weight = huge(4096), huge(4096), randn(4096)
    expected = residual[LAST] + plain_rms_norm(x[LAST].float(), weight.float(), 0.01, 1.0)
    assert_rounds(kernels.rms_norm_add(x, weight, residual, 0.01, 1.0)[0][LAST], expected, BF16)


def test_gate_of_two_tensors_and_joined_gradients_reach_the_last_rows():
    gate, up = huge(4096), huge(4096)
    grad, both = zeros_before_the_last_rows(*gate.shape), torch.cat([gate[LAST], up[LAST]], 1)
    y, (expected,) = with_gradients(plain_gated, (both,), [grad[LAST]])
    assert_rounds(kernels.gated_pair(gate, up, "silu")[LAST], y, BF16)
    whole, sums = kernels.join_gradients(kernels.gated_pair_backward(grad, gate, up, "silu"))
    assert_rounds(whole[LAST], expected, BF16)
    assert_rounds(sums, whole[LAST].float().sum(0), BF16)
