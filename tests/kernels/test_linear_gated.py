import importlib
from unittest import mock

import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import (
    ACTIVATIONS,
    INTERPRETED,
    LAYOUTS,
    Inputs,
    assert_near,
    assert_rounds,
    kernel_module,
    plain_gated,
    with_gradients,
)

module = kernel_module("linear_gated")
BF16 = torch.bfloat16
on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)


def plain(x, weight, activation="silu"):
    return plain_gated(x.float() @ weight.float().T, activation)


def assert_backward_rounds(make, x, weight, activation):
    grad = make(len(x), len(weight) // 2)
    y, (packed,) = with_gradients(
        lambda both: plain_gated(both, activation), [x.float() @ weight.float().T], [grad]
    )
    for given, overwrite in (grad, False), (grad.clone(), True):
        results = module.launch_backward(given, x, weight, activation, 5, overwrite)
        assert_rounds(results[0], packed, make.dtype)
        assert_rounds(results[1], y, make.dtype)
        assert (results[1] is given) == overwrite


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_calls_match(make, layout):
    x, weight = make(2, 5, 24, layout=layout), make(20, 24, scale=0.2)
    assert_near(kernels.linear_gated(x, weight, "silu"), plain(x, weight), make.dtype, make.dtype)


# Ragged on all three axes; more rows than a band, with a last band that is short; one row.
SIZES = [(150, 136, 72), (18 * 128 + 1, 256, 64), (1, 8, 8)]


@pytest.mark.skipif(not INTERPRETED, reason="runs in Triton's interpreter")
@pytest.mark.parametrize(("sizes", "activation"), list(zip(SIZES, ACTIVATIONS, strict=True)))
def test_kernel_matches_in_the_interpreter(sizes, activation, monkeypatch):
    # The interpreter has no arithmetic in bf16, and its int() of a loop's bounds fails under current numpy.
    patch_tensor = importlib.import_module("triton.runtime.interpreter")._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr("triton.runtime.interpreter._patch_lang_tensor", patch_tensor_and_index)
    (rows, width, depth), make = sizes, Inputs("cpu", torch.float32)
    x, weight = make(rows, depth), make(2 * width, depth, scale=depth**-0.5)
    assert_rounds(module.launch(x, weight, activation, 5), plain(x, weight, activation), torch.float32)
    assert_backward_rounds(make, x, weight, activation)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("sizes", "activation"), list(zip(SIZES, ACTIVATIONS, strict=True)))
def test_kernel_matches(sizes, activation):
    (rows, width, depth), make = sizes, Inputs("cuda", BF16)
    x, weight = make(rows, depth), make(2 * width, depth, scale=depth**-0.5)
    assert_rounds(module.launch(x, weight, activation, 5), plain(x, weight, activation), BF16)
    assert_backward_rounds(make, x, weight, activation)
    make.assert_unchanged()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("rows", "width", "depth"), [(4100, 11008, 4096), (2**18 + 9, 8192, 128)])
def test_large_calls_take_the_kernel_and_reach_the_last_rows(rows, width, depth):
    torch.manual_seed(0)
    x = torch.randn(rows, depth, device="cuda", dtype=BF16)
    weight = torch.randn(2 * width, depth, device="cuda", dtype=BF16) * depth**-0.5
    with mock.patch.object(module, "launch", wraps=module.launch) as launch:
        y = kernels.linear_gated(x, weight, "silu")
    assert launch.called
    for last in (4100, 1):
        assert_near(y[-last:], plain(x[-last:], weight), BF16, BF16)
    grad = torch.randn_like(y)
    _, (expected,) = with_gradients(plain_gated, [x[-4100:].float() @ weight.float().T], [grad[-4100:]])
    packed, again = kernels.linear_gated_backward_and_output(grad, x, weight, "silu", overwrite=True)
    assert_rounds(packed[-4100:], expected, BF16)
    assert torch.equal(again, y)
