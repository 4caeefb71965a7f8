import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import LAYOUTS, assert_rounds, plain_layer_norm, plain_rms_norm, with_gradients

# Narrow rows that share a tile, more tiles than programs, rows too wide for a program, one row, and none.
SHAPES = [(2, 37, 3, 64), (21, 1100), (3, 7), (3, 17000), (96,), (2, 0, 96)]
CASES = [(shape, "contiguous") for shape in SHAPES] + [((2, 3, 5, 96), name) for name in LAYOUTS[1:]]


@pytest.mark.parametrize(("shape", "layout"), CASES)
def test_rms_norm_matches_autograd(make, shape, layout):
    x, grad, residual = (make(*shape, layout=layout) for _ in range(3))
    weight = make(shape[-1], layout=layout)
    y, (dx, dw) = with_gradients(lambda x, w: plain_rms_norm(x, w, 0.01, 1.0), (x, weight), [grad])
    got_y, rstd = kernels.rms_norm(x, weight, 0.01, offset=1.0)
    got_dx, got_dw = kernels.rms_norm_backward(grad, x, weight, rstd, 1.0, True, residual)
    assert_rounds(got_y, y, make.dtype)
    assert_rounds(rstd, torch.rsqrt(x.float().square().mean(-1) + 0.01), torch.float32)
    assert_rounds(got_dx, dx + residual, make.dtype)
    assert_rounds(got_dw, dw, make.dtype)


@pytest.mark.parametrize(("shape", "layout"), CASES)
def test_layer_norm_matches_autograd(make, shape, layout):
    x, grad, residual = (make(*shape, layout=layout, shift=2.0) for _ in range(3))
    weight, bias = make(shape[-1], layout=layout), make(shape[-1], layout=layout)
    y, (dx, dw, db) = with_gradients(lambda *a: plain_layer_norm(*a, 0.01), (x, weight, bias), [grad])
    got_y, mean, rstd = kernels.layer_norm(x, weight, bias, 0.01)
    got = kernels.layer_norm_backward(grad, x, weight, mean, rstd, True, residual)
    assert_rounds(got_y, y, make.dtype)
    assert_rounds(mean, x.float().mean(-1), torch.float32)
    for actual, expected in zip(got, (dx + residual, dw, db), strict=True):
        assert_rounds(actual, expected, make.dtype)


def test_frozen_norms_give_only_the_input_gradient(make):
    x, weight, grad = make(40, 96), make(96), make(1).expand(40, 96)
    y, (dx, _) = with_gradients(plain_rms_norm, (x, weight), [grad])
    got_y, rstd = kernels.rms_norm(x, weight, 1e-5)
    got_dx, dw = kernels.rms_norm_backward(grad, x, weight, rstd, 0.0, False)
    assert_rounds(got_y, y, make.dtype)
    assert_rounds(got_dx, dx, make.dtype)
    assert dw is None

    y, (dx, _) = with_gradients(plain_layer_norm, (x, weight), [grad])
    got_y, mean, rstd = kernels.layer_norm(x, weight, None, 1e-5)
    got_dx, dw, db = kernels.layer_norm_backward(grad, x, weight, mean, rstd, False)
    assert_rounds(got_y, y, make.dtype)
    assert_rounds(got_dx, dx, make.dtype)
    assert dw is None and db is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_gradients_overwrite_their_place_in_a_flat_buffer(make, dtype):
    x, grad, weight = make(40, 100), make(40, 100), make(100, dtype=torch.float32)
    before, rms_dw, dw, db, after = make.out(310, dtype=dtype).split([3, 100, 100, 100, 7])
    rstd = kernels.rms_norm(x, weight, 1e-5)[1]
    assert kernels.rms_norm_backward(grad, x, weight, rstd, 0.0, True, weight_out=rms_dw)[1] is rms_dw
    statistics = kernels.layer_norm(x, weight, None, 1e-5)[1:]
    got = kernels.layer_norm_backward(grad, x, weight, *statistics, True, weight_out=dw, bias_out=db)
    assert got[1] is dw and got[2] is db
    assert_rounds(rms_dw, with_gradients(plain_rms_norm, (x, weight), [grad])[1][1], dtype)
    assert_rounds(dw, with_gradients(plain_layer_norm, (x, weight), [grad])[1][1], dtype)
    assert_rounds(db, grad.float().sum(0), dtype)
    assert before.isnan().all() and after.isnan().all()


def test_heads_inside_a_packed_projection_are_normalised(make):
    x, weight, grad = make(2, 7, 6, 64)[:, :, 1:4], make(64), make(2, 7, 3, 64)
    y, (dx, dw) = with_gradients(plain_rms_norm, (x, weight), [grad])
    got_y, rstd = kernels.rms_norm(x, weight, 1e-5)
    got = got_y, *kernels.rms_norm_backward(grad, x, weight, rstd, 0.0, True)
    for actual, expected in zip(got, (y, dx, dw), strict=True):
        assert_rounds(actual, expected, make.dtype)


@pytest.mark.parametrize("width", [100, 9000])
def test_layer_norm_keeps_a_small_variance_under_a_large_mean(make, width):
    x = make(3, width, dtype=torch.float32, shift=3000.0)
    rstd = kernels.layer_norm(x, make(width), None, 0.0)[2]
    torch.testing.assert_close(rstd.double(), x.double().var(-1, correction=0).rsqrt(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("shape", "layout"), CASES)
@pytest.mark.parametrize("centred", [False, True])
def test_norms_add_to_their_input_first(make, shape, layout, centred):
    x, addend, weight = make(*shape), make(*shape, layout=layout), make(shape[-1])
    total = x.clone()
    if centred:
        y = kernels.layer_norm(total, weight, None, 1e-5, add_to_input=addend)[0]
    else:
        y = kernels.rms_norm(total, weight, 1e-5, add_to_input=addend)[0]
    assert_rounds(total, x.float() + addend, make.dtype)
    formula = plain_layer_norm if centred else plain_rms_norm
    assert_rounds(y, formula(total.float(), weight.float()), make.dtype)


@pytest.mark.parametrize(("shape", "layout"), CASES)
def test_rms_norm_backward_also_gives_the_output(make, shape, layout):
    x, grad, weight = make(*shape, layout=layout), make(*shape), make(shape[-1])
    y, (dx, dw) = with_gradients(lambda x, w: plain_rms_norm(x, w, 0.01, 1.0), (x, weight), [grad])
    rstd = kernels.rms_norm(x, weight, 0.01, offset=1.0)[1]
    got = kernels.rms_norm_backward_and_output(grad, x, weight, rstd, 1.0, True)
    for actual, expected in zip(got, (dx, dw, y), strict=True):
        assert_rounds(actual, expected, make.dtype)
