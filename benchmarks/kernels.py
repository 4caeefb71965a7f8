"""Each Triton kernel's speed as a share of the GPU's copy bandwidth: `python -m benchmarks.kernels`.

A kernel is credited with reading each input once and writing each output once, in bf16.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from triton.testing import do_bench

from parcomp import kernels
from parcomp.kernels.cross_entropy import chunk_rows
from parcomp.kernels.cross_entropy_rows import cross_entropy_rows

BATCH, LENGTH = 4, 4096
# Hidden size, feed-forward size, heads, KV heads, vocabulary.
MODELS = {"Llama-3.2-1B": (2048, 8192, 32, 8, 128256), "Llama-2-7B": (4096, 11008, 32, 32, 32000)}

Case = tuple[str, int, Callable[[], object]]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cases(hidden: int, ffn: int, heads: int, kv_heads: int, vocab: int) -> Iterator[Case]:
    """Each kernel's name, the bytes it has to move, and a call to it."""
    x, grad, skipped = (randn(BATCH, LENGTH, hidden) for _ in range(3))
    weight = randn(hidden)
    _, mean, rstd = kernels.layer_norm(x, weight, weight, 1e-5)
    yield "rms_norm", 2 * x.nbytes, partial(kernels.rms_norm, x, weight, 1e-5)
    backward = partial(kernels.rms_norm_backward, grad, x, weight, rstd, 0.0, True, skipped)
    yield "rms_norm_backward", 4 * x.nbytes, backward
    yield "layer_norm", 2 * x.nbytes, partial(kernels.layer_norm, x, weight, weight, 1e-5)
    backward = partial(kernels.layer_norm_backward, grad, x, weight, mean, rstd, True, skipped)
    yield "layer_norm_backward", 4 * x.nbytes, backward

    dim = hidden // heads
    qkv = randn(BATCH, LENGTH, (heads + 2 * kv_heads) * dim)
    cos, sin, weight = randn(1, LENGTH, dim), randn(1, LENGTH, dim), randn(dim)
    q, k, v = kernels.split_rotary(qkv, cos, sin, heads, kv_heads)
    yield "split_rotary", 2 * qkv.nbytes, partial(kernels.split_rotary, qkv, cos, sin, heads, kv_heads)
    yield "split_rotary_backward", 2 * qkv.nbytes, partial(kernels.split_rotary_backward, q, k, v, cos, sin)
    packed_q = qkv[..., :hidden].unflatten(-1, (heads, dim))
    rstd = kernels.rms_norm(packed_q, weight, 1e-5)[1]
    yield "rms_norm per head", 2 * q.nbytes, partial(kernels.rms_norm, packed_q, weight, 1e-5)
    backward = partial(kernels.rms_norm_backward, q, packed_q, weight, rstd, 0.0, True)
    yield "rms_norm_backward per head", 3 * q.nbytes, backward

    gate_up, grad = randn(BATCH, LENGTH, 2 * ffn), randn(BATCH, LENGTH, ffn)
    yield "gated", 3 * grad.nbytes, partial(kernels.gated, gate_up, "silu")
    yield "gated_backward", 5 * grad.nbytes, partial(kernels.gated_backward, grad, gate_up, "silu")

    rows = chunk_rows(BATCH * LENGTH, 2 * vocab, on_gpu=True)
    logits, labels = randn(rows, vocab), torch.randint(vocab, (rows,), device="cuda")
    loss = partial(cross_entropy_rows, logits, vocab, labels, torch.empty(rows, device="cuda"), -100, True)
    yield "cross_entropy_rows", 2 * logits.nbytes, loss
    dw, scale = randn(vocab, hidden).float(), torch.tensor(0.5, device="cuda")
    yield "scale_gradient", 2 * dw.nbytes, partial(kernels.scale_gradient, dw, scale, torch.float32)


def milliseconds(call: Callable[[], object]) -> float:
    return do_bench(call, warmup=5, rep=20, return_mode="median")


def main() -> None:
    source, target = randn(2**29), randn(2**29)
    copy_rate = 2 * source.nbytes / milliseconds(partial(target.copy_, source))
    print(f"{torch.cuda.get_device_name()}: a 1 GiB copy moves {copy_rate / 1e9:.2f} TB/s")
    for model, sizes in MODELS.items():
        print(f"\n{model}, {BATCH} x {LENGTH} tokens")
        for name, size, call in cases(*sizes):
            elapsed = milliseconds(call)
            print(f"  {name:28}{elapsed:7.3f} ms {size / elapsed / copy_rate:5.0%}")


if __name__ == "__main__":
    main()
