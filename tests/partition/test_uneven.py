"""Uneven and shared parts give ranks different graphs, which must still add up to the model's gradient."""

import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from tests.oracle import Trial
from tests.ranks import on_ranks
from tests.training.plain_models import WIDTH, build, call, draw


class OnSequences(nn.Module):
    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, 6, WIDTH, requires_grad=True),)


def branch():
    return nn.Sequential(nn.Linear(WIDTH, 100), nn.GELU(), nn.Linear(100, WIDTH), nn.LayerNorm(WIDTH))


class TwoBranches(OnSequences):
    """Cut at 48 of 100, the first two biases are adjacent on one rank alone."""

    def __init__(self):
        super().__init__()
        self.norm, self.left, self.right = nn.LayerNorm(WIDTH), branch(), branch()

    def forward(self, x):
        normed = self.norm(x)
        return x + self.left(normed) + self.right(normed)


@on_ranks(2)
def test_sibling_gemms_merge_on_all_ranks_or_on_none():
    Trial(nn.Sequential(build(TwoBranches)), example=draw(TwoBranches, 0), tp=2).check(call(TwoBranches))


class Attention(OnSequences):
    def __init__(self, width, kv_width, on_kv=None):
        super().__init__()
        self.width, self.on_kv = width, on_kv
        self.q, self.o = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, kv_width, bias=False), nn.Linear(WIDTH, kv_width)
        self.register_buffer("bias", torch.randn(6, 6))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v, bias = (self.on_kv(k), self.on_kv(v), None) if self.on_kv else (k, v, self.bias)
        return x + self.o(
            F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(1, 2).flatten(2)
        )


@on_ranks(2)
def test_masked_attention_where_one_rank_would_have_a_single_head():
    Trial(build(Attention, width=16, kv_width=16), example=draw(Attention, 0), tp=2).check(call(Attention))


@torch.library.custom_op("tests::clip_gradient", mutates_args=())
def clip_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


clip_gradient.register_fake(torch.empty_like)
clip_gradient.register_autograd(lambda ctx, grad: grad.clamp(-0.05, 0.05))


@on_ranks(3)
def test_a_users_backward_is_not_given_addends_for_a_shared_kv_head():
    parcomp.register_rule(clip_gradient, "... -> ...")
    model = build(Attention, width=8, kv_width=16, on_kv=lambda x: clip_gradient(x))
    Trial(model, example=draw(Attention, 0), tp=3).check(call(Attention))
