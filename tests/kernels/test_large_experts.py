"""The experts' kernels on just over 2**31 elements, where a 32-bit offset would wrap in the last rows."""

import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import assert_rounds, kernel_module, plain_gated, with_gradients
from tests.kernels.test_large import BF16, LAST, huge, randn, seed_and_free  # noqa: F401

pytestmark = pytest.mark.gpu


def test_permuting_reads_and_writes_the_last_rows():
    x = huge(4096)
    # The last tokens go last, and the others are shuffled.
    choices = torch.randint(7, (len(x), 1), device=x.device)
    choices[LAST] = 7
    order, places, _ = kernels.route(choices, 8)
    rows = kernels.permute(x, order, places)
    assert torch.equal(rows[LAST], x[LAST])
    assert torch.equal(kernels.unpermute(rows, order, places)[LAST], x[LAST])
    assert torch.equal(kernels.reorder(x, order, places)[LAST], x[LAST])


def test_the_scaled_gate_reaches_the_last_rows():
    gate_up = huge(2 * 4096)
    scales, grad = randn(len(gate_up)).float(), randn(len(gate_up), 4096)
    y, wanted = with_gradients(
        lambda x, s: plain_gated(x, "silu") * s[:, None], (gate_up[LAST], scales[LAST]), [grad[LAST]]
    )
    assert_rounds(kernels.gated_rows(gate_up, scales, "silu")[LAST], y, BF16)
    found = kernels.gated_rows_backward_and_output(grad, gate_up, scales, "silu")
    for actual, expected, dtype in zip(found, (*wanted, y), (BF16, torch.float32, BF16), strict=True):
        assert_rounds(actual[LAST], expected, dtype)


@pytest.mark.parametrize("by_triton", [True, False])
def test_grouped_gemms_reach_the_last_rows(by_triton, monkeypatch):
    if by_triton:
        monkeypatch.setattr(kernel_module("grouped"), "_is_on_hopper", lambda x: False)
    x, grad, weight = huge(128), huge(128), randn(2, 128, 128)
    ends = torch.tensor([len(x) - 8, len(x)], dtype=torch.int32, device=x.device)
    y, (dx, dw) = with_gradients(lambda x, w: x @ w.T, (x[LAST], weight[1]), [grad[LAST]])
    assert_rounds(kernels.grouped_linear(x, weight, ends)[LAST], y, BF16)
    assert_rounds(kernels.grouped_input_grad(grad, weight, ends)[LAST], dx, BF16)
    assert_rounds(kernels.grouped_weight_grad(grad, x, ends)[1], dw, BF16)
