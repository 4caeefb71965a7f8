import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from parcomp import kernels
from parcomp.errors import ParcompError
from parcomp.kernels.cross_entropy import chunk_rows
from parcomp.kernels.cross_entropy_rows import cross_entropy_rows
from tests.kernels.oracle import LAYOUTS, assert_near, assert_rounds, plain_loss, with_gradients


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("vocab", "layout"), [(50257, "contiguous"), (3, "contiguous"), *((128, name) for name in LAYOUTS[:4])]
)
def test_loss_and_gradients_match_autograd(make, vocab, layout, has_bias):
    x, weight = make(2, 7, 16, layout=layout), make(vocab, 16, layout=layout, scale=0.2)
    bias, labels = make(vocab, scale=0.2) if has_bias else None, make.labels(2, 14, vocab=vocab)[:, ::2]
    labels[0, :3] = torch.tensor([0, vocab - 1, -100])
    inputs = (x, weight, bias) if has_bias else (x, weight)
    expected, grads = with_gradients(functools.partial(plain_loss, labels), inputs)
    loss, count, dx, dw, db = kernels.linear_cross_entropy(x, weight, bias, labels, -100, True, True)
    assert_near(loss, expected, torch.float32, make.dtype)
    assert count.dtype == torch.float32 and count.shape == () and count == (labels != -100).sum()
    assert_near(dx, grads[0], make.dtype, make.dtype)
    assert_near(dw, grads[1], torch.float32, make.dtype)
    if has_bias:
        assert_near(db, grads[2], torch.float32, make.dtype)
    else:
        assert db is None


@pytest.mark.parametrize(("need_input", "need_weight"), [(False, False), (True, False), (False, True)])
def test_only_the_needed_gradients_are_made(make, need_input, need_weight):
    arguments = make(9, 16), make(128, 16), make(128), make.labels(9, vocab=128), -100
    everything = kernels.linear_cross_entropy(*arguments, True, True)
    some = kernels.linear_cross_entropy(*arguments, need_input, need_weight)
    needs = True, True, need_input, need_weight, need_weight
    for actual, expected, needed in zip(some, everything, needs, strict=True):
        torch.testing.assert_close(actual, expected if needed else None)


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_no_labels_give_exact_zeros(make, rows):
    labels = torch.full((rows,), -100, device=make.device)
    results = kernels.linear_cross_entropy(make(rows, 16), make(128, 16), make(128), labels, -100, True, True)
    assert not any(result.any() for result in results)


def test_a_real_token_can_be_the_ignored_one(make):
    x, weight, labels = make(6, 16), make(128, 16, scale=0.2), torch.arange(6, device=make.device) % 3
    expected, (dx, _) = with_gradients(functools.partial(plain_loss, labels, ignore_index=0), (x, weight))
    loss, count, got_dx, _, _ = kernels.linear_cross_entropy(x, weight, None, labels, 0, True, True)
    assert count == 4
    assert_near(loss, expected, torch.float32, make.dtype)
    assert_near(got_dx, dx, make.dtype, make.dtype)


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (3.0, -500.0), (300.0, 0.0)])
def test_rows_survive_large_logits_banned_tokens_and_nan_padding(make, scale, shift):
    vocab, labels = 50257, torch.tensor([50256, -100, 100], device=make.device)
    padded, losses = make(3, 50304, scale=scale, shift=shift).clone(), make.out(3, dtype=torch.float32)
    padded[:, :64], padded[:, vocab:] = -torch.inf, torch.nan
    expected, (grad,) = with_gradients(
        lambda logits: torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
        (padded[:, :vocab].clone(),),
        [torch.ones_like(losses)],
    )
    cross_entropy_rows(padded, vocab, labels, losses, -100, True)
    assert_rounds(losses, expected, torch.float32)
    assert_rounds(padded[:, :vocab].contiguous(), grad, make.dtype)
    assert not padded[:, vocab:].any()
    # Most probabilities are tiny, so compare them by their ratio too.
    torch.testing.assert_close(padded[:, :vocab].float(), grad, rtol=1e-2, atol=1e-30)


@pytest.mark.parametrize(
    ("scale", "softcap"), [(0.0625, 0.0), (-2, 0), (1.0, 30.0), (3.0, 2.0), (1.0, 1e4), (40.0, 1.0)]
)
def test_rows_are_scaled_and_capped_in_fp32(make, scale, softcap):
    vocab, labels = 1500, torch.tensor([1499, -100, 0, 70], device=make.device)
    padded, losses = make(4, 1536, scale=4.0).clone(), make.out(4, dtype=torch.float32)
    padded[:, vocab:] = torch.nan

    def formula(products):
        logits = softcap * torch.tanh(scale * products.double() / softcap) if softcap else scale * products
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none").float()

    expected, (grad,) = with_gradients(formula, (padded[:, :vocab].clone(),), [torch.ones_like(losses)])
    cross_entropy_rows(padded, vocab, labels, losses, -100, True, scale, softcap)
    assert_rounds(losses, expected, torch.float32)
    assert_rounds(padded[:, :vocab].contiguous(), grad, make.dtype)
    assert not padded[:, vocab:].any()


@pytest.mark.parametrize(("scale", "softcap"), [(0.25, 0.0), (1.0, 2.0), (2.0, 3.0)])
def test_gradients_include_the_scale_and_the_cap(make, scale, softcap):
    inputs, labels = (make(9, 16), make(99, 16, scale=0.2), make(99, scale=0.2)), make.labels(9, vocab=99)
    expected, grads = with_gradients(
        functools.partial(plain_loss, labels, scale=scale, softcap=softcap), inputs
    )
    loss, _, *actual = kernels.linear_cross_entropy(*inputs, labels, -100, True, True, scale, softcap)
    assert_near(loss, expected, torch.float32, make.dtype)
    for got, grad, dtype in zip(actual, grads, (make.dtype, torch.float32, torch.float32), strict=True):
        assert_near(got, grad, dtype, make.dtype)


@pytest.mark.parametrize("label", [-1, 50, 2**32])
def test_label_out_of_range_raises(label):
    x, weight, labels = torch.ones(2, 8), torch.ones(50, 8), torch.tensor([1, label])
    with pytest.raises(ParcompError, match=f"label {label} is out of range"):
        kernels.linear_cross_entropy(x, weight, None, labels, -100, True, True)


@pytest.mark.gpu
def test_label_out_of_range_asserts_on_the_device():
    # In a process of its own, since a failed assertion ends the CUDA context.
    program = (
        "import torch; from parcomp import kernels; torch.set_default_device('cuda');"
        "print(kernels.linear_cross_entropy("
        "torch.ones(2, 8), torch.ones(50, 8), None, torch.tensor([1, 50]), -100, False, False)[0].item())"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert result.returncode != 0 and "A label is out of range" in result.stdout + result.stderr


@pytest.mark.gpu
def test_loss_never_waits_for_the_device_or_holds_all_the_logits():
    rows, vocab = 16384, 128256
    x, weight = (torch.randn(size, 64, device="cuda", dtype=torch.bfloat16) for size in (rows, vocab))
    labels = torch.randint(vocab, (rows,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernels.linear_cross_entropy(x, weight, None, labels, -100, True, True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 2**30


@pytest.mark.parametrize(("on_gpu", "fewest", "budget"), [(True, 2, 2**30), (False, 4, 2**25)])
def test_chunks_are_several_and_near_the_budget(on_gpu, fewest, budget):
    for row_bytes in (256, 2 * 128256):
        for rows in [*range(1, 1100), 16384, 16800, 10**6]:
            size = chunk_rows(rows, row_bytes, on_gpu)
            assert -(-rows // size) >= min(fewest, rows) and size * row_bytes <= 1.25 * budget


def test_chunks_are_even_and_aligned():
    assert chunk_rows(16384, 2 * 128256, on_gpu=True) == 4096
    assert chunk_rows(4 * 4095, 2 * 32000, on_gpu=True) == 8192


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "layout"), [(0, "contiguous"), (70, "contiguous"), (70, "spaced")])
def test_gradient_is_scaled_in_fp32(make, rows, layout, dtype):
    gradient, scale = make(rows, 33, layout=layout), torch.tensor(1 / 3, device=make.device)
    expected = gradient.float() / 3
    assert_rounds(kernels.scale_gradient(gradient, scale, dtype), expected, dtype)
    for out in (make.out(rows, 33, dtype=dtype), make.out(33, rows, dtype=dtype).T):
        assert kernels.scale_gradient(gradient, scale, make.dtype, out=out) is out
        assert_rounds(out.contiguous(), expected, dtype)
