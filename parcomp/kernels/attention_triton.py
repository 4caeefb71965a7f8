"""The path of attention that launches parcomp's own Triton kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parcomp.kernels.attention_kernels import key_grad_kernel, output_kernel, query_grad_kernel
from parcomp.kernels.attention_masks import BLOCK, survey_of
from parcomp.kernels.attention_options import Options, Path, Triple
from parcomp.kernels.attention_tilings import Tiling, tile_width, tilings
from parcomp.kernels.rows import ceil_div

MAX_DIM = 256
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    if options.scale < 0:
        return _forward(-q, k, v, replace(options, scale=-options.scale))
    batch, length, heads, _ = q.shape
    state = options.draw_state()
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, ceil_div(length, 16) * 16), dtype=torch.float32)  # See statistics_at.
    _launch(output_kernel, tilings(q)[0], (*_strided(q, k, v, out), lse), q, k, state, options)
    return out, lse, state


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    inputs, statistics = _strided(grad, q, k, v), (lse.contiguous(), lse.new_empty(lse.shape))
    _, by_query, by_key = tilings(q)
    _launch(query_grad_kernel, by_query, (*inputs, *_strided(out, dq), *statistics), q, k, state, options)
    both = _strided(dk, dv)
    for written in ((both[0], None), (None, both[1])) if by_key.apart else (both,):
        _launch(key_grad_kernel, by_key, (*inputs, *written, *statistics), q, k, state, options)
    return dq, dk, dv


def _launch(
    kernel: Any,
    tiling: Tiling,
    tensors: tuple[Any, ...],
    q: Tensor,
    k: Tensor,
    state: Tensor,
    options: Options,
) -> None:
    """An option that is off goes in as None, which compiles its code away."""
    (batch, count, heads, dim), (length, groups), mask = q.shape, k.shape[1:3], options.mask
    owns_keys, is_share = kernel is key_grad_kernel, options.first is not None
    order = None if mask is None or (is_share and not owns_keys) else _order(mask, owns_keys)
    owned = length if owns_keys else count
    tiles = ceil_div(owned if order is None else order.shape[1] * BLOCK, tiling.owned)
    with torch.cuda.device_of(q):
        kernel[(batch * (groups if owns_keys else heads) * tiles,)](
            *tensors,
            *(mask, order, 1 if mask is None else len(mask)),
            *(length, heads, groups, *options.reach(length)),
            *(options.scale, abs(options.softcap) or None),
            *(int(state[0]), options.dropout or None, options.boost),
            *(options.first, count if is_share else None),
            DIM=dim,
            WIDTH=tile_width(dim),
            OWNED=tiling.owned,
            STEP=tiling.step,
            BLOCK=BLOCK,
            ROUGH=q.dtype == torch.bfloat16 and not torch.version.hip,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=None if options.dropout or options.softcap else tiling.registers,  # They would spill.
        )


def _order(mask: Tensor, of_keys: bool) -> Tensor:
    """Any order gives the same results. With one in every case, a capture finds its kernel built."""
    if survey := survey_of(mask):
        return survey.key_order if of_keys else survey.query_order
    blocks = torch.arange(ceil_div(mask.shape[2], BLOCK), dtype=torch.int32, device=mask.device)
    return (blocks if of_keys else blocks.flip(0)).repeat(len(mask), 1)


def _strided(*tensors: Tensor) -> list[tuple[Any, ...]]:
    """Each tensor with its batch, seq and head strides. One whose rows are not dense is copied."""
    dense = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in tensors)
    return [(tensor, *tensor.stride()[:3]) for tensor in dense]


TRITON = Path("triton", _forward, _backward)
