"""The casts to fp8 on just over 2**31 elements, where a 32-bit offset would wrap in the last rows."""

import pytest
import torch
import torch.nn.functional as F

from parcomp import kernels
from parcomp.kernels.fp8_weights import cast_slice
from tests.fp8.test_kernels import assert_casts
from tests.fp8.yardstick import E4M3, E5M2
from tests.kernels.oracle import plain_gated, plain_split_rotary, with_gradients
from tests.kernels.test_large import huge, randn, seed_and_free  # noqa: F401

is_older = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(is_older, reason="this GPU has no fp8")]
LAST = slice(-16, None)


def only_the_last_rows(x):
    """So that the scale has to come from those."""
    x[: LAST.start] = 0
    return x


def assert_last_rows(cast, scale, want, dtype):
    by_rows, by_columns = cast
    assert_casts((by_rows[LAST], by_columns[:, -want.shape[:-1].numel() :].contiguous()), scale, want, dtype)


def test_cast_and_norm_reach_the_last_rows():
    x, weight = only_the_last_rows(huge(4096)), randn(4096)
    scale = kernels.fp8_scale(x)
    assert_last_rows(kernels.to_fp8(x, scale), scale, x[LAST], E4M3)
    scale, rstd = kernels.rms_norm_fp8_scale(x, weight, 1e-5)
    want = F.rms_norm(x[LAST].float(), [4096], weight.float(), 1e-5)
    assert_last_rows(kernels.rms_norm_to_fp8(x, weight, rstd, scale), scale, want, E4M3)


def test_weights_reach_the_last_rows():
    master = only_the_last_rows(huge(4096))
    scale, weight = kernels.fp8_scale(master), torch.empty_like(master, dtype=E4M3)
    cast_slice(weight.view(-1), master.view(-1), scale)
    assert_last_rows((weight, kernels.fp8_transpose(weight)), scale, master[LAST], E4M3)


def test_gate_and_its_gradient_reach_the_last_rows():
    gate_up = only_the_last_rows(huge(2 * 4096))
    grad = randn(len(gate_up), 4096)
    y, (want,) = with_gradients(plain_gated, (gate_up[LAST],), [grad[LAST]])
    scale = kernels.gated_fp8_scale(gate_up, "silu")
    assert_last_rows(kernels.gated_to_fp8(gate_up, scale, "silu"), scale, y, E4M3)
    scale = kernels.gated_backward_fp8_scale(grad, gate_up, "silu")
    assert_last_rows(kernels.gated_backward_to_fp8(grad, gate_up, scale, "silu"), scale, want, E5M2)


def test_rotary_gradient_reaches_the_last_rows():
    q, cos, sin = huge(16, 32, 128), randn(1, 16, 128), randn(1, 16, 128)
    grads = [only_the_last_rows(x) for x in (q, randn(len(q), 16, 8, 128), randn(len(q), 16, 8, 128))]
    _, (want,) = with_gradients(
        lambda x: plain_split_rotary(x, cos, sin, 32, 8), (randn(16, 16, 48 * 128),), [x[LAST] for x in grads]
    )
    scale = kernels.split_rotary_backward_fp8_scale(*grads, cos, sin)
    assert_last_rows(kernels.split_rotary_backward_to_fp8(*grads, cos, sin, scale), scale, want, E5M2)
