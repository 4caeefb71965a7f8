"""Parts that use weights: as matrices, in less usual ways, and in norms."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts.registry import HEADS, LONGEST, VOCAB, WIDTH, linear, part, weight

part("matrices", "linear", lambda m, x, y, s: m.a(x), a=linear())
part("matrices", "linear and residual", lambda m, x, y, s: y + m.a(x), a=linear())
part("matrices", "mlp", lambda m, x, y, s: m.b(F.gelu(m.a(x))), a=linear(outputs=40), b=linear(40))
part("matrices", "odd mlp", lambda m, x, y, s: y + m.b(m.a(x).tanh()), a=linear(outputs=7), b=linear(7))
part(
    "matrices",
    "gated mlp",
    lambda m, x, y, s: m.c(F.silu(m.a(x)) * m.b(x)),
    a=linear(outputs=32, bias=False),
    b=linear(outputs=32, bias=False),
    c=linear(32, bias=False),
)
part("matrices", "siblings", lambda m, x, y, s: m.a(x).tanh() * m.b(x) + m.b(y), a=linear(), b=linear())
part("matrices", "glu", lambda m, x, y, s: m.b(F.glu(m.a(x))), a=linear(outputs=48), b=linear(24))
part("matrices", "of both", lambda m, x, y, s: m.a(torch.cat([x, y], -1)), a=linear(2 * WIDTH))
part("matrices", "one score", lambda m, x, y, s: y * m.a(x).sigmoid(), a=linear(outputs=1))
part("matrices", "matmul", lambda m, x, y, s: x @ m.a, a=weight(WIDTH, WIDTH))
part("matrices", "einsum", lambda m, x, y, s: torch.einsum("bsk,nk->bsn", x, m.a), a=weight(WIDTH, WIDTH))
part("matrices", "flat", lambda m, x, y, s: m.a(x.flatten(0, 1)).view(x.shape), a=linear())
part("matrices", "length first", lambda m, x, y, s: m.a(x.transpose(0, 1)).transpose(0, 1), a=linear())


@part("matrices", "fused gate", a=linear(outputs=48), b=linear(24))
def _(m, x, y, s):
    gate, up = m.a(x).chunk(2, -1)
    return m.b(F.silu(gate) * up)


@part("matrices", "flat, length first", a=linear())
def _(m, x, y, s):
    flat = x.transpose(0, 1).reshape(-1, WIDTH)
    return m.a(flat).view(x.shape[1], x.shape[0], WIDTH).transpose(0, 1)


part("weights", "shared", lambda m, x, y, s: s.shared(x))
part("weights", "shared, transposed", lambda m, x, y, s: x @ s.shared.weight)
part("weights", "shared bias", lambda m, x, y, s: x * s.shared.bias)
part("weights", "twice", lambda m, x, y, s: m.a(m.a(x).tanh()), a=linear())
part("weights", "unused", lambda m, x, y, s: x.tanh(), a=linear())
part("weights", "optional", lambda m, x, y, s: m.a(x) if s.detour else x, a=linear())
part("weights", "either", lambda m, x, y, s: m.a(x) if s.detour else m.b(y).tanh(), a=linear(), b=linear())
part("weights", "scalar", lambda m, x, y, s: x * m.a, a=weight())
part("weights", "a slice", lambda m, x, y, s: F.linear(x, m.a[3 : 3 + WIDTH]), a=weight(24, WIDTH))
part("weights", "normalised", lambda m, x, y, s: F.linear(x, F.normalize(m.a)), a=weight(WIDTH, WIDTH))
part("weights", "low rank", lambda m, x, y, s: x @ (m.a @ m.b), a=weight(WIDTH, 3), b=weight(3, WIDTH))
part("weights", "by position", lambda m, x, y, s: x + m.a[: x.shape[1]], a=weight(LONGEST, WIDTH))
part("weights", "expanded", lambda m, x, y, s: m.a.expand(x.shape) * x, a=weight(WIDTH))
part("weights", "indexed", lambda m, x, y, s: x + m.a[s.ids], a=weight(VOCAB, WIDTH))
part("weights", "embedded", lambda m, x, y, s: x + m.a(s.ids), a=lambda: nn.Embedding(VOCAB, WIDTH, 0))
part("weights", "partly detached", lambda m, x, y, s: m.a(x) + F.linear(y, m.a.weight.detach()), a=linear())


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)


part("norms", "layer norm", lambda m, x, y, s: m.a(x), a=lambda: nn.LayerNorm(WIDTH, 1e-2))
part("norms", "rms norm", lambda m, x, y, s: m.a * rms(x), a=weight(WIDTH))
part("norms", "rms norm and residual", lambda m, x, y, s: y + m.a * rms(x), a=weight(WIDTH))
part("norms", "torch's rms norm", lambda m, x, y, s: m.a(x), a=lambda: nn.RMSNorm(WIDTH, 1e-2))
part("norms", "bare norm", lambda m, x, y, s: F.layer_norm(x + y, [WIDTH], eps=1e-2))
part("norms", "by head", lambda m, x, y, s: (m.a * rms(x.unflatten(2, (HEADS, -1)))).flatten(2), a=weight(4))
part("norms", "of groups", lambda m, x, y, s: m.a(x.mT).mT, a=lambda: nn.GroupNorm(2, WIDTH, 1e-2))
part("norms", "pre-norm", lambda m, x, y, s: x + m.b(m.a * rms(x)), a=weight(WIDTH), b=linear())
