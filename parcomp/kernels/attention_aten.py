"""Unmasked attention through torch's own fused operators: cuDNN, flash, and flash for CPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends import cuda

from parcomp.kernels.attention_options import Options, Path, Triple
from parcomp.kernels.rows import ceil_div

aten = torch.ops.aten

# cuDNN builds plans for every new batch size or length, which takes 135 ms on an H100. Batches padded to
# their longest row would pay that at nearly every step, so only round lengths go to it.
CUDNN_LENGTH_MULTIPLE = 128


def fused_path(q: Tensor, k: Tensor, options: Options) -> Path | None:
    """The fastest of torch's operators that computes this call and its gradient, if any does."""
    # The operators scale scores after hiding some with -inf, which only a positive scale leaves as it is.
    if options.mask is not None or options.window or options.softcap or options.scale <= 0:
        return None
    if q.is_cpu:
        return None if options.dropout else CPU_FLASH
    if (call := described(q, k, options)) is None:
        return None
    if q.shape[1] % CUDNN_LENGTH_MULTIPLE == 0 and cuda.can_use_cudnn_attention(call):
        return CUDNN
    return FLASH if cuda.can_use_flash_attention(call) else None


def described(q: Tensor, k: Tensor, options: Options) -> cuda.SDPAParams | None:
    """A call as torch's checks of its GPU operators take it, or None if it suits none of them."""
    if not q.is_cuda or q.dtype.itemsize != 2 or q.shape[3] % 8 or options.dropout == 1:
        return None
    if not fits_32_bits(q.shape):
        return None
    # torch applies the limits of the backward kernels only to inputs that need a gradient.
    with torch.inference_mode(False), torch.enable_grad():
        row = torch.empty(q.shape[3], dtype=q.dtype, device=q.device, requires_grad=True)
        query, key = row.expand(q.shape).transpose(1, 2), row.expand(k.shape).transpose(1, 2)
        return cuda.SDPAParams(query, key, key, None, options.dropout, options.causal, True)


def fits_32_bits(shape: Sequence[int]) -> bool:
    """Past 2**31 elements the operators read out of bounds. Their scratch copies are padded to tiles."""
    batch, length, heads, dim = shape
    padded = batch * (length + 127) * heads * ceil_div(dim, 64) * 64
    # A slice of a merged q/k/v spans up to three times its size.
    return 3 * padded < 2**31


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    out, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        *heads_first(q, k, v), None, True, options.dropout, options.causal, scale=options.scale
    )
    state = torch.stack((seed, offset)).flatten() if options.dropout else options.draw_state()
    return out.transpose(1, 2), lse, state


def _cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    if options.dropout:
        seed, offset = (word.to(q.device, copy=True) for word in state)
    else:
        seed = offset = q.new_empty((), dtype=torch.int64)
    # cuDNN's cached plan assumes that the output and its gradient have the strides they had last time.
    tensors = heads_first(grad.contiguous(), q, k, v, out.contiguous())
    lengths = (None, None, q.shape[1], k.shape[1])
    dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, lse, seed, offset, None, *lengths, options.dropout, options.causal, scale=options.scale
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    out, lse, _, _, _, _, words, _, _ = aten._scaled_dot_product_flash_attention(
        *heads_first(q, k, v), options.dropout, options.causal, scale=options.scale
    )
    return out.transpose(1, 2), lse, words.view(torch.int64) if options.dropout else options.draw_state()


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    words = (state.to(q.device) if options.dropout else q.new_empty(2, dtype=torch.int64)).view(torch.uint64)
    tensors = heads_first(grad, q, k, v, out)
    lengths = (None, None, q.shape[1], k.shape[1])
    dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
        *tensors, lse, *lengths, options.dropout, options.causal, words, words[1], scale=options.scale
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *heads_first(q, k, v), 0.0, options.causal, scale=options.scale
    )
    return out.transpose(1, 2), lse, options.draw_state()


def _cpu_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *heads_first(grad, q, k, v, out), lse, 0.0, options.causal, scale=options.scale
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """[batch, heads, seq, dim] views. Only a layout that the operators could misread is copied."""
    return [
        (tensor if _readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)).transpose(1, 2)
        for tensor in tensors
    ]


def _readable(tensor: Tensor) -> bool:
    """Whether rows are dense, in order and, on a GPU, 16-byte aligned, as in a slice of a merged q/k/v."""
    batch, seq, head, dim = tensor.stride()
    aligned = tensor.is_cpu or not (batch % 8 or seq % 8 or head % 8 or tensor.data_ptr() % 16)
    return aligned and dim == 1 and batch >= seq >= head >= tensor.shape[3]


CUDNN = Path("cudnn", _cudnn_forward, _cudnn_backward)
FLASH = Path("flash", _flash_forward, _flash_backward)
CPU_FLASH = Path("cpu flash", _cpu_forward, _cpu_backward)
