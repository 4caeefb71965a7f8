"""Attention in plain PyTorch, a block of queries at a time, with every option and on any device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from parcomp.kernels.attention_options import Options, Path, Triple

BLOCK = 128


class _Block(NamedTuple):
    """Queries against the keys in their reach. Tensors are [batch, groups, heads a group, query, key]."""

    queries: slice
    keys: slice
    scores: Tensor  # -inf where the key is hidden
    slope: Tensor | float  # of a score, against the product of its query and key
    kept: Tensor | float  # dropout's factor


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Triple:
    state = options.draw_state()
    out = q.new_empty(q.shape)
    grouped_out = out.unflatten(2, (k.shape[2], -1))
    q, k, v = _widen(q).unflatten(2, (k.shape[2], -1)), _widen(k), _widen(v)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[3], q.shape[1]))
    for queries, keys, scores, _, kept in _blocks(q, k, state, options):
        total = scores.logsumexp(-1)
        # Any finite value gives a query that sees no key probabilities of zero, where -inf gives NaN.
        lse[..., queries] = total.masked_fill_(total == -torch.inf, 0)
        weights = scores.sub_(total[..., None]).exp_().mul_(kept)
        grouped_out[:, queries] = torch.einsum("bgrqk,bkgd->bqgrd", weights, v[:, keys])
    return out, lse.flatten(1, 2), state


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, options: Options
) -> Triple:
    dtype, grouping = q.dtype, (k.shape[2], -1)
    grad, q = _widen(grad).unflatten(2, grouping), _widen(q).unflatten(2, grouping)
    k, v, lse = _widen(k), _widen(v), lse.unflatten(1, grouping)
    dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for queries, keys, scores, slope, kept in _blocks(q, k, state, options):
        probabilities = scores.sub_(lse[..., queries, None]).exp_()
        weights = probabilities * kept
        dv[:, keys] += torch.einsum("bgrqk,bqgrd->bkgd", weights, grad[:, queries])
        dscores = torch.einsum("bqgrd,bkgd->bgrqk", grad[:, queries], v[:, keys]).mul_(weights)
        dscores.sub_(probabilities.mul_(dscores.sum(-1, keepdim=True))).mul_(slope)
        dq[:, queries] = torch.einsum("bgrqk,bkgd->bqgrd", dscores, k[:, keys])
        dk[:, keys] += torch.einsum("bgrqk,bqgrd->bkgd", dscores, q[:, queries])
    return dq.flatten(2, 3).to(dtype), dk.to(dtype), dv.to(dtype)


def _blocks(q: Tensor, k: Tensor, state: Tensor, options: Options) -> Iterator[_Block]:
    """The same blocks, with the same dropout, for forward and for backward."""
    length, offset = k.shape[1], options.first or 0
    behind, ahead = options.reach(length)
    position = torch.arange(length, device=q.device)
    generator = torch.Generator(q.device).manual_seed(int(state[0])) if options.dropout else None
    for first in range(0, q.shape[1], BLOCK):
        queries = slice(first, min(first + BLOCK, q.shape[1]))
        placed = slice(offset + first, offset + queries.stop)
        keys = slice(max(placed.start - behind, 0), placed.stop + ahead)
        scores = torch.einsum("bqgrd,bkgd->bgrqk", q[:, queries], k[:, keys]).mul_(options.scale)
        slope: Tensor | float = options.scale
        if options.softcap:
            squashed = scores.div_(options.softcap).tanh_()
            scores, slope = squashed * options.softcap, (1 - squashed.square()) * options.scale

        query, key = position[None, placed, None], position[keys]
        visible = (key >= query - behind) & (key <= query + ahead)
        if options.mask is not None:
            allowed, start, end = options.mask.unbind(1)
            in_document = (key >= start[:, placed, None]) & (key < end[:, placed, None])
            visible = visible & in_document & (allowed[:, None, keys] != 0)
        scores.masked_fill_(~visible[:, None, None], -torch.inf)

        kept: Tensor | float = 1.0
        if generator is not None:
            draws = torch.rand(scores.shape, generator=generator, dtype=q.dtype, device=q.device)
            kept = draws.ge_(options.dropout).mul_(options.boost)
        yield _Block(queries, keys, scores, slope, kept)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


TWIN = Path("twin", _forward, _backward)
