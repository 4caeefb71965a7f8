"""Runs a few lines of a forward, compiled and unmodified, and compares the two."""

import copy

import torch
from torch import nn

import parcomp
from tests.oracle import compare, compare_gradients, gradients


class Runs(nn.Module):
    """`body` takes the module, a value that carries a gradient, and one that does not."""

    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.mean = body, nn.Linear(8, 8), nn.Buffer(torch.randn(8))

    def forward(self, x):
        return self.body(self, self.linear(x), x * 2) + self.linear.bias


def check(body):
    torch.manual_seed(0)
    model, x = Runs(body), torch.randn(2, 3, 8)
    unmodified = copy.deepcopy(model)
    parcomp.compile(model, parcomp.Plan(precision="fp32"))
    got, want = model(x), unmodified(x)
    for output in (got, want):
        output.square().sum().backward()
    compare("outputs", {"result": got, "mean": model.mean}, {"result": want, "mean": unmodified.mean})
    compare_gradients(gradients(model), gradients(unmodified))
