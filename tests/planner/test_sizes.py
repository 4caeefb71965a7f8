"""An example's tensors follow the declared sizes as the trace relates them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp.planner.study import Study


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(8, 8), loss

    def forward(self, x, other):
        return self.loss(self.linear(x), other)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


CASES = {
    "mask": (lambda y, m: (y @ y.mT + m).sum(), (2, 6, 8), torch.ones(6, 6), [(4, 32, 8), (32, 32)]),
    "positions": (lambda y, p: (y * p[:, None]).sum(), (2, 6, 8), torch.ones(6), [(4, 32, 8), (32,)]),
    "shifted": (lambda y, t: F.cross_entropy(y[:, :-1].mT, t), (2, 6, 8), ids(2, 5), [(4, 32, 8), (4, 31)]),
    "flat": (lambda y, t: F.cross_entropy(y.flatten(0, 1), t), (2, 6, 8), ids(12), [(4, 32, 8), (128,)]),
    "features": (lambda y, w: (y * w).sum(), (3, 8), torch.ones(8), [(4, 8), (8,)]),
    "one row": (lambda y, m: (y * m[..., None]).sum(), (1, 6, 8), torch.ones(1, 6), [(4, 32, 8), (4, 32)]),
}


@pytest.mark.parametrize("case", CASES)
def test_declared_sizes_reach_every_tensor_of_the_example(case):
    loss, shape, other, expected = CASES[case]
    model, example = Model(loss), (torch.ones(shape), other)
    plan = parcomp.Plan(batch=4, seq_len=32, memory="1GiB", precision="fp32")
    assert Study.offline(model, plan, example).price(plan).call.shapes == expected
    want = model(*example).item()
    assert parcomp.compile(model, plan, example=example)(*example).item() == pytest.approx(want, rel=1e-4)
