"""The ranks' shares of attention add up to the whole, on every path."""

from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest
import torch

from parcomp.kernels import attention, share_attention, share_attention_backward
from parcomp.kernels.attention import PATHS
from parcomp.runtime.cuts import chunks_of, share_length
from tests.kernels.test_attention import Case, assert_near, assert_rate, reference

SHARED = {
    "causal": Case(),
    "both ways": Case(causal=False),
    "fewer tokens than chunks": Case(length=4),
    "window": Case(window=40),
    "documents and holes": Case(packed=True, padding="holes"),
    "both ways, left padding": Case(causal=False, padding="left"),
    "soft cap": Case(softcap=2.0, length=300),
}


def is_plain(case):
    return not (case.window or case.packed or case.padding or case.softcap or case.dropout)


def shares(case, ranks, q):
    """For each rank: its chunks, the positions of its share, and which of those are no padding."""
    size = share_length(case.length, ranks) // 2
    for chunks in (chunks_of(rank, ranks) for rank in range(ranks)):
        positions = torch.cat([torch.arange(n * size, (n + 1) * size, device=q.device) for n in chunks])
        yield chunks, positions.clamp(max=case.length - 1), positions < case.length


def attend(case, ranks, q, k, v, grad, path):
    totals = [torch.zeros(x.shape, device=x.device) for x in (q, q, k, v)]
    arguments = case.arguments(q.device)
    for chunks, positions, real in shares(case, ranks, q):
        torch.manual_seed(chunks[0])
        own = q[:, positions]
        out, lse, seed = share_attention(own, k, v, *arguments, chunks=chunks)
        assert PATHS[seed[-1]].name == path and out.isfinite().all()
        given = grad[:, positions] * real[:, None, None]
        dq, dk, dv = share_attention_backward(given, own, k, v, out, lse, seed, *arguments, chunks=chunks)
        assert not dq[:, ~real].any()
        totals[0][:, positions[real]], totals[1][:, positions[real]] = (
            out[:, real].float(),
            dq[:, real].float(),
        )
        totals[2] += dk
        totals[3] += dv
    return [total.to(q.dtype) for total in totals]


def check_shares(case, dtype, path, device="cpu", ranks=3):
    q, k, v, grad = case.tensors(dtype, device)
    kept = None
    if case.dropout:  # One-hot values copy the probabilities that survive into the output.
        one_hot = torch.eye(case.length, case.dim, dtype=dtype, device=device)[None, :, None].expand_as(k)
        kept = attend(case, ranks, q, k, one_hot, grad, path)[0][..., : case.length].transpose(1, 2) != 0
        assert_rate(kept[case.visible(device).expand_as(kept)], 1 - case.dropout)
    assert_near(attend(case, ranks, q, k, v, grad, path), reference(case, q, k, v, grad, kept), dtype)


DROPPED = Case(length=30, dim=32, dropout=0.3, padding="right")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SHARED)
def test_shares_add_up_to_the_whole(name, dtype):
    check_shares(SHARED[name], dtype, "cpu flash" if is_plain(SHARED[name]) else "twin")


@pytest.mark.parametrize("name", SHARED)
def test_padding_repeats_the_last_tokens_output(name):
    case = replace(SHARED[name], length=7)  # The last of six chunks is all padding, and the fourth is half.
    q, k, v, _ = case.tensors(torch.float32, "cpu")
    whole = attention(q, k, v, *case.arguments("cpu"))[0]
    for chunks, positions, _ in shares(case, 3, q):
        out = share_attention(q[:, positions], k, v, *case.arguments("cpu"), chunks=chunks)[0]
        torch.testing.assert_close(out, whole[:, positions])


def test_backward_replays_each_chunks_dropout():
    check_shares(DROPPED, torch.float32, "twin")


def choosing_triton():
    module = import_module("parcomp.kernels.attention_share")
    return mock.patch.object(module, "_choose_path", lambda *_: next(x for x in PATHS if x.name == "triton"))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [333, 1536])
@pytest.mark.parametrize("name", SHARED)
def test_shares_add_up_to_the_whole_on_a_gpu(name, length):
    case = replace(SHARED[name], length=length, dim=64)
    q, k, *_ = case.tensors(torch.bfloat16, "cuda")
    own = q[:, : share_length(length, 3)]
    path = PATHS[share_attention(own, k, k, *case.arguments("cuda"), chunks=(0, 5))[2][-1]].name
    assert path in (("cudnn", "flash") if is_plain(case) else ("triton",))
    check_shares(case, torch.bfloat16, path, "cuda")
