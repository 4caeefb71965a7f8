"""Parts that treat each token by itself."""

import torch

from tests.differential.parts.registry import WIDTH, linear, part, plain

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
part("pointwise", "where", lambda m, x, y, s: torch.where(s.keep[..., None], x, y))
part("pointwise", "filled", lambda m, x, y, s: x.masked_fill(~s.keep[..., None], 0.5))
part("pointwise", "gathered", lambda m, x, y, s: x * y.gather(2, s.ids[..., None] % WIDTH).tanh())


@part("pointwise", "without gradients", a=linear())
def _(m, x, y, s):
    with torch.no_grad():
        gate = m.a(y).sigmoid()
    return m.a(x) * gate
