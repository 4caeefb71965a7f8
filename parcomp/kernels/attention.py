"""Attention's entry points, and the choice of the path that computes a call.

A path is a `forward(q, k, v, options) -> (out, lse, state)` and a matching `backward`. None of them
builds a length-by-length tensor or repeats a KV head. `state` is two int64 words that replay the dropout.
"""

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.kernels.attention_aten import CPU_FLASH, CUDNN, FLASH, fused_path
from parcomp.kernels.attention_masks import attention_mask
from parcomp.kernels.attention_options import Options, Path
from parcomp.kernels.attention_triton import DTYPES, MAX_DIM, TRITON
from parcomp.kernels.attention_twin import TWIN
from parcomp.kernels.backend import runs_triton

__all__ = ["attention", "attention_backward", "attention_mask", "path_taken"]

PATHS = (TWIN, CPU_FLASH, CUDNN, FLASH, TRITON)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of q [batch, seq, heads, dim] over k and v [batch, seq, groups, dim], of any strides.

    With a `window`, query i sees the keys j > i - window. With a `softcap`, scaled scores become
    softcap * tanh(scores / softcap). Zero turns either off. A query that sees no key gives zeros.

    Returns the contiguous output, and `lse` and `seed`, which only `attention_backward` can read. Dropout
    draws from torch's default generators: the CPU's or the device's, depending on the path.
    """
    options = checked_options(q, k, v, mask, causal, window, scale, softcap, dropout)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        path = _choose_path(q, k, options)
        out, lse, state = path.forward(q, k, v, options)
    # torch's backend switches can change before backward, so the path is recorded. It goes in the seed's
    # length, which the host can read without waiting for the device.
    return out.contiguous(), lse, torch.nn.functional.pad(state, (0, PATHS.index(path)))


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The contiguous gradients of q, k and v, by the path and with the dropout that forward used."""
    options = checked_options(q, k, v, mask, causal, window, scale, softcap, dropout)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        dq, dk, dv = path_taken(seed).backward(grad.to(q.dtype), q, k, v, out, lse, seed[:2], options)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def _choose_path(q: Tensor, k: Tensor, options: Options) -> Path:
    """The fastest path that computes this call."""
    return (fused_path(q, k, options) if q.numel() else None) or general_path(q)


def general_path(q: Tensor) -> Path:
    """The fastest of those that take every option."""
    return TRITON if q.numel() and runs_triton(q) and q.dtype in DTYPES and q.shape[3] <= MAX_DIM else TWIN


def path_taken(seed: Tensor) -> Path:
    """The path of the forward call that returned this seed."""
    return PATHS[len(seed) - 2]


def checked_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
    dropout: float,
    is_share: bool = False,
) -> Options:
    """Checks what the kernels take on trust, and drops a mask or window that hides nothing."""
    batch, length, heads, dim = q.shape
    length, groups = k.shape[1] if is_share else length, k.shape[2]
    if not k.shape == v.shape == (batch, length, groups, dim) or heads % groups:
        raise ParcompError(
            f"attention got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; it needs "
            "q [batch, seq, heads, dim] and k, v [batch, seq, groups, dim], with groups dividing heads."
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ParcompError(f"attention got q, k, v in {q.dtype}, {k.dtype}, {v.dtype}; cast them to one.")
    if window < 0 or (window and not causal):
        raise ParcompError(f"attention got window={window}, causal={causal}; use 0, or more with causal.")
    if not 0 <= dropout <= 1:
        raise ParcompError(f"attention got dropout={dropout}; use a probability from 0 to 1.")
    if mask is None or mask.numel() == 0:
        mask = None
    elif mask.shape in ((batch, 3, length), (1, 3, length)) and mask.dtype == torch.int32:
        mask = mask.contiguous()
    else:
        raise ParcompError(
            f"attention got a {mask.dtype} mask {list(mask.shape)}; pass what attention_mask returns for "
            f"a batch of {batch} and a length of {length}."
        )
    window = window if window < length else 0
    return Options(mask, bool(causal), window, float(scale), float(softcap), float(dropout))
