"""The parts that random models are made of, by family. Each maps two [batch, length, WIDTH] values to one.

A part is `apply(m, x, y, s)`: `m` is its module, with the members that its entry names, and `s` is the call's
`Scope`. Results stay near unit size, so that a deep model is still well conditioned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, VOCAB, EXPERTS, LONGEST, RATE = 16, 4, 23, 6, 16, 0.5


@dataclass
class Scope:
    """What the parts of one call share."""

    ids: Tensor
    features: Tensor
    keep: Tensor  # [batch, length], and true for each row's first token
    detour: bool
    shared: nn.Linear
    replayed: list[Tensor] | None  # for the reference: the masks that the compiled model drew
    masks: list[Tensor] = field(default_factory=list)
    sides: list[Tensor] = field(default_factory=list)  # further outputs
    penalties: list[Tensor] = field(default_factory=list)  # further terms of the loss

    def dropout(self, x, training, inplace=False):
        if self.replayed is None or not training:
            return F.dropout(x, RATE, training, inplace)
        return x * self.replayed[len(self.masks)] / (1 - RATE)

    def seen(self, result, if_dropped):
        """Reads a mask off a later value, and not off the dropout itself, which so can still be fused."""
        self.masks.append(result != if_dropped)
        return result


class Entry(NamedTuple):
    apply: Callable
    members: dict[str, Callable]


FAMILIES: dict[str, list[str]] = {}
PARTS: dict[str, Entry] = {}


class Part(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        for member, make in PARTS[name].members.items():
            setattr(self, member, make())

    def forward(self, x, y, scope):
        return PARTS[self.name].apply(self, x, y, scope)


def part(family, name, apply=None, **members):
    def register(apply):
        FAMILIES.setdefault(family, []).append(name)
        PARTS[name] = Entry(apply, members)

    return register(apply) if apply else register


def plain(family, functions):
    """Parts that are functions of the two values alone."""
    for name, function in functions.items():
        part(family, name, lambda m, x, y, s, function=function: function(x, y))


def linear(inputs=WIDTH, outputs=WIDTH, bias=True):
    return lambda: nn.Linear(inputs, outputs, bias)


def weight(*shape):
    return lambda: nn.Parameter(torch.randn(shape) / (shape[-1] if len(shape) > 1 else 1) ** 0.5)


def buffer(*shape):
    return lambda: nn.Buffer(torch.randn(shape))


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)


def numbered(x, dim):
    return torch.arange(x.shape[dim], dtype=x.dtype).view(-1, *[1] * (x.ndim - dim - 1))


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

part("norms", "layer norm", lambda m, x, y, s: m.a(x), a=lambda: nn.LayerNorm(WIDTH, 1e-2))
part("norms", "rms norm", lambda m, x, y, s: m.a * rms(x), a=weight(WIDTH))
part("norms", "rms norm and residual", lambda m, x, y, s: y + m.a * rms(x), a=weight(WIDTH))
part("norms", "torch's rms norm", lambda m, x, y, s: m.a(x), a=lambda: nn.RMSNorm(WIDTH, 1e-2))
part("norms", "bare norm", lambda m, x, y, s: F.layer_norm(x + y, [WIDTH], eps=1e-2))
part("norms", "by head", lambda m, x, y, s: (m.a * rms(x.unflatten(2, (HEADS, -1)))).flatten(2), a=weight(4))
part("norms", "of groups", lambda m, x, y, s: m.a(x.mT).mT, a=lambda: nn.GroupNorm(2, WIDTH, 1e-2))
part("norms", "pre-norm", lambda m, x, y, s: x + m.b(m.a * rms(x)), a=weight(WIDTH), b=linear())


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


def clip(grad):
    return (16 * grad).tanh() / 8


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it shows a gradient that is scaled, or only an addend."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return clip(grad)


def product(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).contiguous()


def clipping_operator(name):
    operator = torch.library.custom_op(f"tests::{name}", product, mutates_args=())
    operator.register_fake(lambda x, y: x.new_empty(x.shape))
    operator.register_autograd(
        lambda ctx, grad: tuple(clip(grad) * other for other in reversed(ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


# The ranks register a sharding rule for the second.
clipped_product, ruled_product = map(clipping_operator, ("clipped_product", "ruled_product"))

plain(
    "pointwise",
    {
        "sum": lambda x, y: torch.add(x, y, alpha=0.5),
        "product": lambda x, y: x * y.tanh(),
        "quotient": lambda x, y: x / (1 + y * y),
        "shifted": lambda x, y: 1 - x,
        "detached": lambda x, y: x * y.detach().sigmoid(),
        "cut off": lambda x, y: x.detach(),
        "in fp64": lambda x, y: x.double().sin().to(x.dtype),
        "softmax": lambda x, y: x.softmax(-1) * 4,
        "halves": lambda x, y: torch.cat([x[..., 5:], y[..., :5]], -1),
        "interleaved": lambda x, y: torch.stack([x[..., ::2], y[..., 1::2]], -1).flatten(2),
        "features shuffled": lambda x, y: x.unflatten(2, (2, -1)).mT.flatten(2),
        "a sum of features": lambda x, y: x + y.sum(-1, keepdim=True) / 4,
        "a spread": lambda x, y: x * y.var(-1, keepdim=True).tanh(),
        "like": lambda x, y: torch.full_like(y, 0.5) * x + x.new_ones(x.shape[0], 1, WIDTH),
    },
)
part("foreign", "its own backward", lambda m, x, y, s: Clipped.apply(x))
part("foreign", "a weight's own backward", lambda m, x, y, s: x * Clipped.apply(m.a), a=weight(WIDTH))
part("foreign", "an operator with a rule", lambda m, x, y, s: ruled_product(m.a(x), y.tanh()), a=linear())
part("foreign", "an operator", lambda m, x, y, s: clipped_product(m.a(x), y.tanh()), a=linear())
part(
    "foreign", "a penalty's own backward", lambda m, x, y, s: s.penalties.append(Clipped.apply(y.mean())) or x
)
part("pointwise", "where", lambda m, x, y, s: torch.where(s.keep[..., None], x, y))
part("pointwise", "filled", lambda m, x, y, s: x.masked_fill(~s.keep[..., None], 0.5))
part("pointwise", "gathered", lambda m, x, y, s: x * y.gather(2, s.ids[..., None] % WIDTH).tanh())


@part("pointwise", "without gradients", a=linear())
def _(m, x, y, s):
    with torch.no_grad():
        gate = m.a(y).sigmoid()
    return m.a(x) * gate


def mixing(family, dim):
    """Parts that mix the rows or the tokens, which a microbatch or a share cannot compute by itself."""
    first = (slice(None),) * dim + (slice(None, 1),)
    functions = {
        "centred": lambda x, y: x - y.mean(dim, keepdim=True) / 2,
        "summed": lambda x, y: x + y.sum(dim, keepdim=True) / 4,
        "running sum": lambda x, y: x.cumsum(dim) / 2,
        "reversed": lambda x, y: x.flip(dim) + y,
        "rolled": lambda x, y: x.roll(1, dim),
        "softmax": lambda x, y: x.softmax(dim) * y,
        "log-sum": lambda x, y: x - y.logsumexp(dim, keepdim=True) / 2,
        "first": lambda x, y: x * y[first].tanh(),
        "last": lambda x, y: x + y.select(dim, -1).unsqueeze(dim),
        "counted": lambda x, y: x / x.shape[dim] + y,
        "fixed": lambda x, y: x / int(x.shape[dim]) + y,
        "branching": lambda x, y: x.tanh() if x.shape[dim] > 3 else x + y,
        "every other": lambda x, y: x + y.movedim(dim, 0)[::2].mean(0).unsqueeze(dim),
        "numbered": lambda x, y: x + numbered(x, dim).sin(),
        "indexed": lambda x, y: x.index_select(dim, torch.arange(x.shape[dim]) // 2),
        "doubled": lambda x, y: torch.cat([x, y], dim).tanh().unflatten(dim, (2, -1)).mean(dim),
        "repeated": lambda x, y: x.repeat_interleave(2, dim).sin().unflatten(dim, (2, -1)).mean(dim),
        "pairs": lambda x, y: ((a := x.movedim(dim, 1)) @ a.mT / WIDTH).tanh().matmul(a).movedim(1, dim) / 2,
    }
    plain(family, {f"{family} {name}": function for name, function in functions.items()})

    @part(family, f"{family} stacked for a linear", a=linear())
    def _(m, x, y, s):
        one, other = m.a(torch.cat([x, y], dim)).chunk(2, dim)
        return one * other.sigmoid()


mixing("tokens", 1)
part("tokens", "delayed", lambda m, x, y, s: F.pad(x, (0, 0, 1, 0))[:, :-1] + y)
part("tokens", "convolved", lambda m, x, y, s: m.a(x.mT).mT, a=lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
part("tokens", "pooled", lambda m, x, y, s: x + m.a((y * s.keep[..., None]).mean(1))[:, None], a=linear())
mixing("rows", 0)
part("rows", "reshaped across", lambda m, x, y, s: x.transpose(0, 1).reshape(x.shape))
part("rows", "over all", lambda m, x, y, s: x / (1 + y.square().mean()))
part("rows", "by the mask's count", lambda m, x, y, s: x + y / s.keep.sum())


@part("in place", "through views", a=linear())
def _(m, x, y, s):
    z = m.a(x)
    left = z[..., :4]
    z[..., 4:8] = y[..., :4] * 2
    z += y
    left.mul_(0.5)
    return z


@part("in place", "into zeros")
def _(m, x, y, s):
    z = torch.zeros_like(x)
    z[..., 2:9] += x[..., :7]
    z[..., 6:] -= y[..., 6:]
    return z


@part("in place", "a token and a row", a=linear())
def _(m, x, y, s):
    z = m.a(x)
    z[:, 0] = y[:, -1]
    z[0].mul_(2)
    return z


@part("in place", "through a flat view")
def _(m, x, y, s):
    z = x.contiguous().clone()
    z.view(-1, WIDTH)[:, 3].add_(y.flatten(0, 1)[:, 0])
    z.mT[:, 1].zero_()
    return z


@part("in place", "after it was returned")
def _(m, x, y, s):
    s.sides.append(z := x + y)
    return z.mul_(0.5)


part("in place", "activation", lambda m, x, y, s: F.silu(m.a(x), inplace=True), a=linear())
part("in place", "fill", lambda m, x, y, s: m.a(x).masked_fill_(~s.keep[..., None], 0), a=linear())
part("in place", "copy", lambda m, x, y, s: torch.empty_like(x).copy_(y[:, :1]).add_(x))
part("in place", "scatter", lambda m, x, y, s: (x * 1).scatter_add_(2, s.ids[..., None] % WIDTH, y[..., :1]))
part("in place", "by index", lambda m, x, y, s: (x * 1).index_add_(2, torch.arange(WIDTH) // 2, y))

part("buffers", "constant", lambda m, x, y, s: x * m.a, a=buffer(WIDTH))
part("buffers", "constant matrix", lambda m, x, y, s: F.linear(x, m.a) / 4, a=buffer(WIDTH, WIDTH))
part("buffers", "table", lambda m, x, y, s: x + m.a[: x.shape[1]], a=buffer(LONGEST, WIDTH))


@part("buffers", "batch norm", a=lambda: nn.BatchNorm1d(WIDTH, 1e-1))
def _(m, x, y, s):
    return m.a(torch.cat([x, y.cos()]).mT).mT[: x.shape[0]]  # Even one token then has a variance.


@part("buffers", "running mean", a=linear(), mean=buffer(WIDTH))
def _(m, x, y, s):
    z = m.a(x - m.mean).tanh()
    if m.training:
        with torch.no_grad():
            m.mean.mul_(0.5).add_(z.mean((0, 1)), alpha=0.5)
    return z


@part("buffers", "counter", calls=lambda: nn.Buffer(torch.zeros((), dtype=torch.long)))
def _(m, x, y, s):
    m.calls += 1
    return x / m.calls.to(x.dtype) + y


@part("buffers", "assigned", last=buffer(WIDTH))
def _(m, x, y, s):
    z = x + m.last
    m.last = y.detach()[-1, -1].tanh()
    return z


@part("buffers", "a buffer that nothing reads", a=linear(), peak=buffer())
def _(m, x, y, s):
    m.peak.copy_(y.detach().amax())
    return m.a(x)


def nonzero(x):
    return x.tanh() + 2


part("dropout", "dropout", lambda m, x, y, s: s.seen(s.dropout(nonzero(x), m.training), 0) / 4)
part("dropout", "and residual", lambda m, x, y, s: s.seen(y + s.dropout(nonzero(x), m.training), y) / 4)
part("dropout", "in place", lambda m, x, y, s: s.seen(s.dropout(nonzero(x), m.training, True), 0) / 4)
part(
    "dropout",
    "inside an mlp",
    lambda m, x, y, s: m.b(s.seen(s.dropout(nonzero(m.a(x)), m.training), 0)) / 4,
    a=linear(outputs=32),
    b=linear(32),
)
part(
    "dropout",
    "of a weight",
    lambda m, x, y, s: x @ s.seen(s.dropout(nonzero(m.a), m.training), 0) / 16,
    a=weight(WIDTH, WIDTH),
)


@part("dropout", "after a linear", a=linear())
def _(m, x, y, s):
    return s.seen(y + s.dropout(F.linear(x.tanh() / 4, m.a.weight, m.a.bias + 3), m.training), y) / 8


def by_hand(name, draw):
    """Dropout as models write it themselves. `draw` gives which elements of its argument are kept."""

    def apply(m, x, y, s):
        if not m.training:
            return s.seen(x, x)
        return s.seen(nonzero(x) * (s.replayed[len(s.masks)] if s.replayed else draw(x)), 0) / 2

    part("dropout", name, apply)


by_hand("by rand_like", lambda x: torch.rand_like(x) >= RATE)
by_hand("by rand", lambda x: torch.rand(x.shape) >= RATE)
by_hand("by bernoulli_", lambda x: x.new_empty(x.shape).bernoulli_(1 - RATE))


def one_mask(name, shape):
    def apply(m, x, y, s):
        return x * s.seen(s.dropout(x.new_ones(*shape(*x.shape[:2]), WIDTH), m.training), 0)

    part("dropout", name, apply)


one_mask("one mask for all rows", lambda rows, length: (1, length))
one_mask("one mask for all tokens", lambda rows, length: (rows, 1))


def output(name, value, **members):
    def apply(m, x, y, s):
        s.sides.append(value(m, x, y))
        return x

    part("outputs", name, apply, **members)


def penalty(name, value, **members):
    def apply(m, x, y, s):
        s.penalties.append(value(m, x, y))
        return x

    part("outputs", name, apply, **members)


part("outputs", "an input returned", lambda m, x, y, s: s.sides.append(s.features) or x)
output("returned", lambda m, x, y: y)
output("returned flat", lambda m, x, y: y.flatten(0, 1))
output("returned length first", lambda m, x, y: y.transpose(0, 1))
output("returned detached", lambda m, x, y: y.detach().square().mean())
output("a head of its own", lambda m, x, y: m.a(y), a=linear(outputs=3))
output("a weight", lambda m, x, y: m.a * 2, a=weight(WIDTH))
output("a mean of rows", lambda m, x, y: y.mean(0))
penalty("a penalty", lambda m, x, y: y.square().mean())
penalty("a product of means", lambda m, x, y: (x.sigmoid().mean((0, 1)) * y.sigmoid().mean((0, 1))).sum())
penalty("a weight's penalty", lambda m, x, y: m.a.square().sum(), a=weight(WIDTH, WIDTH))


def mixture(name, chosen, early=False, balanced=False):
    """In both forms that transformers has had, and with its grouped GEMM: torch's traces only in bf16."""

    def apply(m, x, y, s):
        from transformers.integrations import moe  # noqa: F401

        grouped, flat = torch.ops.transformers.grouped_mm_fallback, x.tanh().flatten(0, 1)
        shares = m.router(flat).softmax(-1)
        scales, choices = shares.topk(chosen)
        keys, order = choices.reshape(-1).sort()
        ends = keys.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        gate, up = grouped(flat[order // chosen], m.wide, ends).chunk(2, -1)
        rows = grouped(F.silu(gate) * up, m.narrow.transpose(1, 2), ends)
        if early:
            places = torch.empty_like(order)
            places[order] = torch.arange(order.shape[0])
            slots = (rows * scales.reshape(-1)[order].unsqueeze(-1))[places].view(-1, chosen, WIDTH)
        else:
            slots = torch.empty_like(rows).index_copy(0, order, rows).view(-1, chosen, WIDTH)
            slots = slots * scales.unsqueeze(-1)
        if balanced:
            s.penalties.append(shares.mean(0).square().sum())
        return y + 4 * slots.sum(1).view(x.shape)

    matrices = {"wide": weight(EXPERTS, WIDTH, 24), "narrow": weight(EXPERTS, WIDTH, 12)}
    part("experts", name, apply, router=linear(outputs=EXPERTS), **matrices)


mixture("mixture", 2)
mixture("mixture, weighted early", 2, early=True)
mixture("mixture with a balancing loss", 3, balanced=True)
mixture("one expert a token", 1)
