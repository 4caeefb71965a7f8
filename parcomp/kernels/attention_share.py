"""Attention of one context-parallel rank's queries over all the keys.

The queries are two chunks of equal size, and `chunks` says which of the sequence's they are. A chunk may
reach past the sequence's end, or lie beyond it. Such queries are padding, and have no gradient.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from parcomp.kernels.attention import PATHS, checked_options, general_path
from parcomp.kernels.attention_aten import CPU_FLASH, CUDNN, FLASH, fits_32_bits, fused_path
from parcomp.kernels.attention_options import Options, Path, Triple
from parcomp.kernels.attention_twin import TWIN

_FUSED = (CPU_FLASH, CUDNN, FLASH)
_WORDS = 2  # of a chunk's dropout state


def share_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
    dropout: float,
    *,
    chunks: Sequence[int],
) -> Triple:
    """As `attention`, whose mask covers all of the sequence."""
    options = checked_options(q, k, v, mask, causal, window, scale, softcap, dropout, is_share=True)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        path, out = _choose_path(q, k, options), q.new_empty(q.shape)
        statistics, states = [], []
        for rows, padding, first in _chunks(q, k, chunks):
            if rows.start < rows.stop:
                out[:, rows], lse, state = _forward(path, q[:, rows], k, v, replace(options, first=first))
                statistics.append(lse)
                states.append(state)
                last = out[:, rows.stop - 1 : rows.stop]
            else:
                as_last = replace(options, first=k.shape[1] - 1, dropout=0.0)
                last = TWIN.forward(q[:, padding][:, :1], k, v, as_last)[0]
            # Padding repeats the last token in every value, so nothing computed from it is less finite.
            out[:, padding] = last
        lse = torch.cat(statistics, 2) if statistics else q.new_empty(0, dtype=torch.float32)
    # The seed is on the host. It has each chunk's dropout state and its width in `lse`, and then the path.
    words = [
        n for state, part in zip(states, statistics, strict=True) for n in (*state.tolist(), part.shape[2])
    ]
    return out, lse, torch.tensor([*words, PATHS.index(path)], device="cpu")


def share_attention_backward(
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
    *,
    chunks: Sequence[int],
) -> Triple:
    """The gradient of q, and this rank's addends of those of k and v."""
    options = checked_options(q, k, v, mask, causal, window, scale, softcap, dropout, is_share=True)
    path, records, at = PATHS[int(seed[-1])], seed[:-1].view(-1, _WORDS + 1), 0
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        real = [(rows, first) for rows, _, first in _chunks(q, k, chunks) if rows.start < rows.stop]
        for (rows, first), record in zip(real, records, strict=True):
            own = lse[:, :, at : (at := at + int(record[_WORDS]))].contiguous()
            given = grad[:, rows].to(q.dtype), q[:, rows]
            for keys, part in _parts(path, given[1], k, replace(options, first=first)):
                found = path.backward(
                    *given, k[:, keys], v[:, keys], out[:, rows], own, record[:_WORDS], part
                )
                for total, addend in zip((dq[:, rows], dk[:, keys], dv[:, keys]), found, strict=True):
                    total += addend
    return dq, dk, dv


def _choose_path(q: Tensor, k: Tensor, options: Options) -> Path:
    size = math.gcd(q.shape[1] // 2, k.shape[1])  # The lengths of every call are multiples of it.
    # torch's operators keep their dropout state on the device, where the host would have to wait for it.
    can_fuse = q.numel() and not options.dropout and (q.is_cpu or fits_32_bits(k.shape[:2] + q.shape[2:]))
    fused = fused_path(q[:, :size], k[:, :size], options) if can_fuse else None
    return fused or general_path(q)


def _chunks(q: Tensor, k: Tensor, chunks: Sequence[int]) -> Iterator[tuple[slice, slice, int]]:
    """Each chunk's real queries, its padding, and the position of its first query."""
    size = q.shape[1] // 2
    for at, number in zip((0, size), chunks, strict=True):
        real = at + min(max(k.shape[1] - number * size, 0), size)
        yield slice(at, real), slice(real, at + size), number * size


def _parts(path: Path, q: Tensor, k: Tensor, options: Options) -> list[tuple[slice, Options]]:
    """The keys of each call. torch's operators disagree on what causality means for fewer queries than keys,
    so they get the keys beside the queries as one causal square, and those before them with no mask.
    """
    if path not in _FUSED or not options.causal:
        return [(slice(None), options)]
    first = options.first or 0
    before = [(slice(first), replace(options, causal=False))] if first else []
    return [(slice(first, first + q.shape[1]), options), *before]


def _forward(path: Path, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    one, *more = (path.forward(q, k[:, keys], v[:, keys], x) for keys, x in _parts(path, q, k, options))
    if not more:
        return one
    (near, near_lse, state), (far, far_lse, _) = one, more[0]
    lse = torch.logaddexp(near_lse, far_lse)
    weight = (far_lse - lse).exp_().reshape(*lse.shape[:3], 1).transpose(1, 2)
    return near.to(weight.dtype).lerp_(far.to(weight.dtype), weight), lse, state
