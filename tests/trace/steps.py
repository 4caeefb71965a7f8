"""Trains a small model for a few steps, compiled and unmodified, with a change between them."""

import torch
from torch import nn

import parcomp
from tests.oracle import compare, compare_gradients, gradients


class Holds(nn.Module):
    """`body` takes the module and its linear's result. `build` makes its `held`."""

    def __init__(self, build, body):
        super().__init__()
        self.body, self.linear, self.mean = body, nn.Linear(8, 8), nn.Buffer(torch.randn(8))
        self.held = build(self)

    def forward(self, x):
        return self.body(self, self.linear(x))


def compiled(build, body, example=None):
    torch.manual_seed(0)
    return parcomp.compile(Holds(build, body), parcomp.Plan(precision="fp32"), example=example)


def check(build, body, change=lambda model: None):
    torch.manual_seed(0)
    unmodified, model = Holds(build, body), compiled(build, body)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, unmodified)]
    for length in (3, 5, 3):
        x = torch.randn(2, length, 8)
        got, want = model(x), unmodified(x)
        for output in (got, want):
            output.square().mean().backward()
        compare("outputs", {"result": got, "mean": model.mean}, {"result": want, "mean": unmodified.mean})
        compare_gradients(gradients(model), gradients(unmodified))
        for each, optimizer in zip((model, unmodified), optimizers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            change(each)
