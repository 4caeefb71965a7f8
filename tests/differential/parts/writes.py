"""Parts that write in place, and parts that read and update buffers."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts.registry import LONGEST, WIDTH, buffer, linear, part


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
