"""Parts that mix the rows or the tokens, which a microbatch or a share cannot compute by itself."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts.registry import WIDTH, linear, numbered, part, plain


def squeezed(few, dim):
    """Up to a size of eight there is one, which is squeezed and broadcast."""
    return (few.squeeze(0) if few.shape[0] == 1 else few.mean(0)).softmax(0).unsqueeze(dim)


def mixing(family, dim):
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
        "one in eight": lambda x, y: x * squeezed(y.movedim(dim, 0)[::8], dim),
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
