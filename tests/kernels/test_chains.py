"""The kernels that stand for a short elementwise chain, and the bias gradients that they give in passing."""

import pytest
import torch

from parcomp import ParcompError, kernels
from tests.kernels.oracle import ACTIVATIONS, assert_rounds, plain_layer_norm, plain_rms_norm, with_gradients

# More than one strip and one block of columns, an odd width, one row, and none.
CASES = [((2, 35, 136), "contiguous"), ((3, 7), "sliced"), ((7,), "spaced"), ((2, 0, 7), "contiguous")]
CASES += [((2, 3, 136), "swapped"), ((2, 3, 136), "expanded")]


def column_sums(x):
    return x.float().reshape(-1, x.shape[-1]).sum(0)


@pytest.mark.parametrize(
    ("shape", "layout", "kind"),
    [(*case, "gelu_tanh") for case in CASES] + [((3, 7), "contiguous", kind) for kind in ("silu", "gelu")],
)
def test_activation_matches_autograd(make, shape, layout, kind):
    x, grad = make(*shape, layout=layout, scale=3.0), make(*shape, layout=layout)
    y, (dx,) = with_gradients(ACTIVATIONS[kind], (x,), [grad])
    assert_rounds(kernels.activation(x, kind), y, make.dtype)
    got = kernels.activation_backward_and_output(grad, x, kind, need_bias=True)
    for actual, expected in zip(got, (dx, column_sums(dx), y), strict=True):
        assert_rounds(actual, expected, make.dtype)


def test_activation_backward_overwrites_only_what_it_replaces(make):
    x, grad = make(70, 136), make(70, 136)
    y, (dx,) = with_gradients(ACTIVATIONS["gelu_tanh"], (x,), [grad])
    own_grad = grad.clone()
    assert kernels.activation_backward(own_grad, x, "gelu_tanh", overwrite=True) == (own_grad, None)
    assert_rounds(own_grad, dx, make.dtype)

    before, db, after = make.out(142, dtype=torch.float32).split([3, 136, 3])
    places = grad.clone(), db, x.clone()
    got = kernels.activation_backward_and_output(*places[::2], "gelu_tanh", True, True, bias_out=db)
    for actual, place, expected in zip(got, places, (dx, column_sums(dx), y), strict=True):
        assert actual is place
        assert_rounds(actual, expected, place.dtype)
    assert before.isnan().all() and after.isnan().all()


@pytest.mark.parametrize(("shape", "layout"), CASES)
def test_dropout_applies_the_mask_that_it_returns(make, shape, layout):
    x, residual, grad = (make(*shape, layout=layout) for _ in range(3))
    y, kept = kernels.dropout_add(x, residual, 0.25)
    assert kept.dtype == torch.bool and kept.shape == x.shape
    assert_rounds(y, residual.float() + x.float() * kept / 0.75, make.dtype)
    dx, db = kernels.dropout_backward(grad, kept, 0.25, need_bias=True)
    assert_rounds(dx, grad.float() * kept / 0.75, make.dtype)
    assert_rounds(db, column_sums(grad.float() * kept / 0.75), make.dtype)


def test_dropout_draws_independent_elements_from_torchs_generator(make):
    def mask(seed, layout="contiguous"):
        torch.manual_seed(seed)
        x = make(4, 32, 136, layout=layout)
        return kernels.dropout_add(x, x, 0.25)[1].flatten()

    kept = mask(0)
    assert torch.equal(kept, mask(0, "swapped"))
    assert abs(kept.float().mean() - 0.75) < 0.017  # five standard deviations, as below
    for other in (mask(1), *(kept.roll(shift) for shift in (1, 2, 3, 4, 136, 512, 2048))):
        assert abs((kept == other).float().mean() - (0.75**2 + 0.25**2)) < 0.02


@pytest.mark.parametrize(("shape", "layout"), CASES)
def test_gradients_are_joined_and_summed(make, shape, layout):
    parts = [make(*shape[:-1], width, layout=layout) for width in (shape[-1], 7, 7)]
    whole, db = kernels.join_gradients(parts)
    assert whole.is_contiguous() and torch.equal(whole, torch.cat(parts, -1))
    assert_rounds(db, column_sums(whole), make.dtype)


@pytest.mark.parametrize(("shape", "layout"), [*CASES[:4], ((2, 9000), "contiguous")])
def test_rms_norm_adds_a_residual_to_its_result(make, shape, layout):
    x, residual, weight = make(*shape, layout=layout), make(*shape, layout=layout), make(shape[-1])
    y, rstd = kernels.rms_norm_add(x, weight, residual, 0.01, 1.0)
    assert_rounds(y, residual + plain_rms_norm(x.float(), weight.float(), 0.01, 1.0), make.dtype)
    assert_rounds(rstd, torch.rsqrt(x.float().square().mean(-1) + 0.01), torch.float32)


@pytest.mark.parametrize(("width", "has_bias"), [(136, True), (7, False), (9000, True)])
def test_layer_norm_backward_also_gives_the_output(make, width, has_bias):
    x, grad, weight = make(3, width, shift=2.0), make(3, width), make(width)
    bias = make(width, layout="spaced") if has_bias else None
    y, (dx, dw) = with_gradients(lambda x, w: plain_layer_norm(x, w, bias), (x, weight), [grad])
    statistics = kernels.layer_norm(x, weight, bias, 1e-5)[1:]
    got = kernels.layer_norm_backward_and_output(grad, x, weight, *statistics, True, bias)
    for actual, expected in zip(got, (dx, dw, column_sums(grad), y), strict=True):
        assert_rounds(actual, expected, make.dtype)


def test_unknown_settings_are_refused():
    x = torch.ones(2, 2)
    with pytest.raises(ParcompError, match="'relu'"):
        kernels.activation(x, "relu")
    with pytest.raises(ParcompError, match="rate 1"):
        kernels.dropout_add(x, x, 1.0)


@pytest.mark.parametrize("rows", [(), (0,), (2, 75)])
def test_a_bias_gradient_sums_strips_that_nothing_else_writes(make, rows):
    grad = make(*rows, 140)[..., 3:]
    assert_rounds(kernels.linear_bias_grad(grad), grad.float().reshape(-1, 137).sum(0), make.dtype)
