"""Seeded inputs in awkward layouts, the operators' plain formulas, and the comparison with them."""

import importlib
import os

import torch
import torch.nn.functional as F

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LAYOUTS = ["contiguous", "sliced", "swapped", "spaced", "expanded"]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def kernel_module(name):
    """By import, since in the package an operator's function hides its module."""
    return importlib.import_module(f"parcomp.kernels.{name}")


def force_triton(assign):
    for name in ("activation", "dropout", "strips", "norm_add", "norm_rotary", "embedding"):
        assign(kernel_module(name), "runs_triton", lambda tensor: True)
    for name in ("permute", "gated_rows", "grouped"):
        assign(kernel_module(name), "runs_triton", lambda tensor: True)
    for name in ("rms_norm", "layer_norm", "rotary", "gated", "cross_entropy_rows", "scale"):
        assign(kernel_module(name), "runs_triton", lambda tensor: True)


class Inputs:
    def __init__(self, device, dtype):
        self.device, self.dtype, self.made = device, dtype, []
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, layout="contiguous", dtype=None, scale=1.0, shift=0.0):
        def draw(*sizes):
            values = torch.randn(sizes, generator=self.generator) * scale + shift
            return values.to(self.device, dtype or self.dtype)

        *rows, width = shape
        if layout == "sliced":
            tensor = draw(*rows, width + 32)[..., 16:-16]
        elif layout == "swapped":
            tensor = draw(*reversed(rows), width).permute(*reversed(range(len(rows))), -1)
        elif layout == "spaced":
            tensor = draw(*rows, 2 * width)[..., 1::2]
        elif layout == "expanded":
            tensor = draw(width).expand(shape)
        else:
            tensor = draw(*shape)
        self.made.append((tensor, tensor.clone()))
        return tensor

    def labels(self, *shape, vocab):
        """About a quarter are ignored."""
        labels = torch.randint(vocab, shape, generator=self.generator)
        return labels.masked_fill(torch.rand(shape, generator=self.generator) < 0.25, -100).to(self.device)

    def out(self, *shape, dtype):
        return torch.full(shape, torch.nan, device=self.device, dtype=dtype)

    def assert_unchanged(self):
        assert all(torch.equal(tensor, before) for tensor, before in self.made)


def with_gradients(formula, inputs, grads=None):
    """A formula's result on fp32 copies of the inputs, and autograd's gradient for each."""
    leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
    result = formula(*leaves)
    grads = None if grads is None else [grad.float() for grad in grads]
    return result, torch.autograd.grad(result, leaves, grads)


def assert_rounds(actual, expected, dtype):
    """`actual` is contiguous, and is `expected` rounded once to `dtype`, give or take fp32's own error."""
    assert actual.dtype == dtype and actual.is_contiguous()
    # The interpreter truncates to bf16, where hardware rounds to the nearest.
    rounding = 0.0 if dtype == torch.float32 else 2**-7 if INTERPRETED else 2**-8
    size = expected.detach().abs().max().item() if expected.numel() else 0.0
    torch.testing.assert_close(actual.float(), expected.detach(), rtol=rounding, atol=1e-5 * size)


def assert_near(actual, expected, dtype, computed_in):
    """For results that pass through rounded values on their way, such as a GEMM's operands."""
    assert actual.dtype == dtype and actual.is_contiguous() and actual.shape == expected.shape
    tolerance = 1e-5 if computed_in == torch.float32 else 1e-2
    assert (actual.float() - expected).norm() <= tolerance * expected.norm()


def plain_rms_norm(x, weight, eps=1e-5, offset=0.0):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight)


def plain_layer_norm(x, weight, bias=None, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return plain_rms_norm(centred, weight, eps) + (0 if bias is None else bias)


def plain_rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, :, None] + torch.cat((-second, first), -1) * sin[:, :, None]


def plain_split_rotary(qkv, cos, sin, heads, kv_heads):
    q, k, v = qkv.unflatten(2, (-1, cos.shape[-1])).split([heads, kv_heads, kv_heads], 2)
    return plain_rotary(q, cos, sin), plain_rotary(k, cos, sin), v


def plain_gated(gate_up, activation="silu"):
    gate, up = gate_up.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def plain_loss(labels, x, weight, bias=None, ignore_index=-100, scale=1.0, softcap=0.0):
    logits = scale * F.linear(x, weight, bias).flatten(0, -2)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return F.cross_entropy(logits, labels.flatten(), ignore_index=ignore_index, reduction="sum")
