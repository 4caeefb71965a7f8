"""Parts that draw masks. Each returns its mask, for the reference to replay."""

import torch
import torch.nn.functional as F

from tests.differential.parts.registry import RATE, WIDTH, linear, part, weight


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
