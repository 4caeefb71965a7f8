"""Kernels on tensors of just over 2**31 elements, where a 32-bit offset would wrap in the last rows."""

import functools

import pytest
import torch

from parcomp import kernels
from parcomp.kernels.cross_entropy_rows import cross_entropy_rows
from tests.kernels import oracle
from tests.kernels import test_attention as attention
from tests.kernels.oracle import assert_near, assert_rounds, with_gradients

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
LAST = slice(-8, None)


@pytest.fixture(autouse=True)
def seed_and_free():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=BF16)


def huge(*row):
    return randn(2**31 // torch.Size(row).numel() + 16, *row)


@pytest.mark.parametrize("width", [128, 4096, 16384])
@pytest.mark.parametrize("centred", [False, True])
def test_norms_reach_the_last_rows(width, centred):
    x, weight = huge(width), randn(width)
    # With a gradient in the last rows alone, the weight's gradient must come from them.
    grad = torch.zeros_like(x)
    grad[LAST] = randn(8, width)
    formula = oracle.plain_layer_norm if centred else oracle.plain_rms_norm
    expected, (dx, dw) = with_gradients(formula, (x[LAST], weight), [grad[LAST]])
    y, *statistics = (
        kernels.layer_norm(x, weight, None, 1e-5) if centred else kernels.rms_norm(x, weight, 1e-5)
    )
    assert_rounds(y[LAST], expected, BF16)
    del y
    if centred:
        got = kernels.layer_norm_backward(grad, x, weight, *statistics, True, residual=x)
    else:
        got = kernels.rms_norm_backward(grad, x, weight, *statistics, 0.0, True, residual=x)
    assert_rounds(got[0][LAST], dx + x[LAST], BF16)
    assert_rounds(got[1], dw, BF16)


@pytest.mark.parametrize("width", [2048, 4096, 8192])
def test_norm_weight_gradient_sums_every_row_and_repeats_exactly(width):
    x, grad, weight = randn(9001, width), randn(9001, width), randn(width)
    rstd = kernels.rms_norm(x, weight, 1e-5)[1]
    runs = [torch.empty(width, device="cuda") for _ in range(3)]
    for out in runs:
        dx, _ = kernels.rms_norm_backward(grad, x, weight, rstd, 0.0, True, weight_out=out)
    _, expected = with_gradients(oracle.plain_rms_norm, (x, weight), [grad])
    assert_rounds(dx, expected[0], BF16)
    assert_rounds(runs[0], expected[1], torch.float32)
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_gate_reaches_the_last_rows():
    gate_up = huge(2 * 8192)
    y = kernels.gated(gate_up, "silu")
    expected, (grad,) = with_gradients(oracle.plain_gated, (gate_up[LAST],), [y[LAST]])
    assert_rounds(y[LAST], expected, BF16)
    assert_rounds(kernels.gated_backward(y, gate_up, "silu")[LAST], grad, BF16)


def test_rotary_reaches_the_last_rows():
    x = huge(32, 128)[None]
    cos, sin = randn(1, x.shape[1], 128), randn(1, x.shape[1], 128)
    formula = functools.partial(oracle.plain_rotary, cos=cos[:, LAST], sin=sin[:, LAST])
    y, (dx,) = with_gradients(formula, (x[:, LAST],), [x[:, LAST]])
    assert_rounds(kernels.rotary(x, cos, sin)[:, LAST], y, BF16)
    assert_rounds(kernels.rotary_backward(x, cos, sin)[:, LAST], dx, BF16)


def test_split_rotary_reaches_the_last_rows():
    qkv, cos, sin = huge(64, 48 * 128), randn(1, 64, 128), randn(1, 64, 128)
    parts = kernels.split_rotary(qkv, cos, sin, 32, 8)
    expected, (grad,) = with_gradients(
        lambda x: oracle.plain_split_rotary(x, cos, sin, 32, 8), (qkv[LAST],), [part[LAST] for part in parts]
    )
    for part, reference in zip(parts, expected, strict=True):
        assert_rounds(part[LAST], reference, BF16)
    assert_rounds(kernels.split_rotary_backward(*parts, cos, sin)[LAST], grad, BF16)


def test_cross_entropy_kernel_reaches_the_last_rows():
    logits, labels = randn(16800, 128256), torch.randint(128256, (16800,), device="cuda")
    losses = torch.empty(16800, device="cuda")
    formula = functools.partial(torch.nn.functional.cross_entropy, target=labels[LAST], reduction="none")
    expected, (grad,) = with_gradients(formula, (logits[LAST],), [torch.ones(8, device="cuda")])
    cross_entropy_rows(logits, 128256, labels, losses, -100, True)
    assert_rounds(losses[LAST], expected, torch.float32)
    torch.testing.assert_close(logits[LAST].float(), grad, rtol=2**-8 + 1e-5, atol=0)


def test_soft_capped_loss_reaches_the_last_rows():
    logits, labels = randn(16800, 128256), torch.randint(128256, (16800,), device="cuda")
    losses = torch.empty(16800, device="cuda")
    expected, (grad,) = with_gradients(
        lambda x: torch.nn.functional.cross_entropy(4 * (x / 8).tanh(), labels[LAST], reduction="none"),
        (logits[LAST],),
        [torch.ones(8, device="cuda")],
    )
    cross_entropy_rows(logits, 128256, labels, losses, -100, True, scale=0.5, softcap=4.0)
    assert_rounds(losses[LAST], expected, torch.float32)
    torch.testing.assert_close(logits[LAST].float(), grad, rtol=2**-8 + 1e-5, atol=0)


def test_part_of_a_vocabulary_reaches_the_last_rows():
    logits, labels = randn(16800, 128256), torch.randint(128256, (16800,), device="cuda")
    losses = torch.empty(16800, device="cuda")
    # The other rank holds the same logits, which this gather stands for.
    expected, (grad, _) = with_gradients(
        lambda *parts: torch.nn.functional.cross_entropy(torch.cat(parts, 1), labels[LAST], reduction="none"),
        (logits[LAST], logits[LAST]),
        [torch.ones(8, device="cuda")],
    )
    cross_entropy_rows(logits, 128256, labels, losses, -100, True, gather=lambda t: t.expand(2, -1))
    assert_rounds(losses[LAST], expected, torch.float32)
    torch.testing.assert_close(logits[LAST].float(), grad, rtol=2**-8 + 1e-5, atol=0)


@pytest.mark.parametrize("vocab", [128256, 50257])
def test_fused_loss_matches_in_every_chunk(vocab):
    x, weight, labels = randn(16800, 256), randn(vocab, 256) / 16, torch.full((16800,), -100, device="cuda")
    kept = slice(49, None, 50)
    labels[kept] = torch.randint(vocab, (336,), device="cuda")
    expected, grads = with_gradients(functools.partial(oracle.plain_loss, labels[kept]), (x[kept], weight))
    loss, count, dx, dw, _ = kernels.linear_cross_entropy(x, weight, None, labels, -100, True, True)
    assert count == 336 and not dx[labels == -100].any()
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=0)
    assert_near(dx[kept].contiguous(), grads[0], BF16, BF16)
    assert_near(dw, grads[1], torch.float32, BF16)


def test_share_of_attention_reaches_the_last_rows():
    case, q = attention.Case(batch=8, length=256, heads=32, groups=8, dim=128, scale=0.1), huge(256, 32, 128)
    k, v = randn(2, len(q), 256, 8, 128)
    # The two chunks of a single rank are the whole sequence. `q` is also the upstream gradient.
    out, lse, seed = kernels.share_attention(q, k, v, *case.arguments("cuda"), chunks=(0, 1))
    grads = kernels.share_attention_backward(
        q, q, k, v, out, lse, seed, *case.arguments("cuda"), chunks=(0, 1)
    )
    expected = attention.reference(case, q[LAST], k[LAST], v[LAST], q[LAST])
    attention.assert_near([x[LAST] for x in (out, *grads)], expected, BF16)


def test_scaling_reaches_the_last_rows():
    gradient = huge(4096)
    scaled = kernels.scale_gradient(gradient, torch.tensor(0.3, device="cuda"), BF16)
    assert_rounds(scaled[LAST], gradient[LAST].float() * 0.3, BF16)
