"""Parts that attend."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts.registry import HEADS, WIDTH, linear, numbered, part


def heads(x):
    return x.unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def rotated(x):
    angles = numbered(x, 2) * torch.tensor([1.0, 0.3, 1.0, 0.3], dtype=x.dtype)
    return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()


def attention(name, attend, groups=HEADS, cross=False):
    def apply(m, x, y, s):
        other = y if cross else x
        return m.o(joined(attend(heads(m.q(x)), heads(m.k(other)), heads(m.v(other)), s)))

    narrow = linear(outputs=WIDTH // HEADS * groups, bias=False)
    part("attention", name, apply, q=linear(), k=narrow, v=narrow, o=linear())


def written_out(q, k, v, s):
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 2).masked_fill(future, -torch.inf).softmax(-1) @ v


sdpa = F.scaled_dot_product_attention
attention("causal", lambda q, k, v, s: sdpa(q, k, v, is_causal=True))
attention("across", lambda q, k, v, s: sdpa(q, k, v, scale=0.3), cross=True)
attention("grouped", lambda q, k, v, s: sdpa(q, k, v, is_causal=True, enable_gqa=True), groups=2)
attention("one group", lambda q, k, v, s: sdpa(q, k, v, is_causal=True, enable_gqa=True), groups=1)
attention("repeated", lambda q, k, v, s: sdpa(q, *(x.repeat_interleave(2, 1) for x in (k, v))), groups=2)
attention("rotary", lambda q, k, v, s: sdpa(rotated(q), rotated(k), v, is_causal=True))
attention("masked", lambda q, k, v, s: sdpa(q, k, v, s.keep[:, None, None]))
attention("biased", lambda q, k, v, s: sdpa(q, k, v, -(numbered(q, 2) - numbered(q, 2).T).abs() / 4))
attention("a bias with a gradient", lambda q, k, v, s: sdpa(q, k, v, v.mean(-1)[:, :, None]))
attention("written out", written_out)
attention("keys as values", lambda q, k, v, s: sdpa(q, k, k, is_causal=True))
attention("one query", lambda q, k, v, s: q + sdpa(q[:, :, -1:], k, v))
attention("a prefix", lambda q, k, v, s: sdpa(q, *(torch.cat([x[:, :, :1], x], 2) for x in (k, v))))
attention("no softmax", lambda q, k, v, s: q @ (k.mT @ v) / q.shape[2])
part(
    "attention",
    "torch's",
    lambda m, x, y, s: m.a(x, x, x, need_weights=False)[0],
    a=lambda: nn.MultiheadAttention(WIDTH, HEADS, batch_first=True),
)


@part("attention", "fused qkv", a=linear(outputs=3 * WIDTH), o=linear())
def _(m, x, y, s):
    return y + m.o(joined(sdpa(*map(heads, m.a(x).chunk(3, -1)), is_causal=True)))
