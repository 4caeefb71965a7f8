"""Slices of a dimension that varies, at lengths on both sides of their bounds."""

import copy

import pytest
import torch
from torch import nn

import parcomp
from tests.oracle import compare_gradients, gradients

SLICES = {
    "head": lambda m, x: x[:, :4],
    "tail": lambda m, x: x[:, -3:],
    "middle": lambda m, x: x[:, 2:5],
    "inside": lambda m, x: x[:, 1:-1],
    "crossing": lambda m, x: x[:, -4:3],
    "stepped": lambda m, x: x[:, 3::2],
    "second half": lambda m, x: x[:, x.size(1) // 2 :],
    "positions": lambda m, x: x + m.table[: x.size(1)],
}


class Slicing(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.table = name, nn.Parameter(torch.randn(12, 8))
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(SLICES[self.name](self, self.first(x) * self.table[0]))


@pytest.mark.parametrize("lengths", [(6, 9, 2), (2, 9, 4)], ids=str)
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_matches_at_every_length(name, lengths):
    torch.manual_seed(0)
    unmodified = Slicing(name)
    model = parcomp.compile(copy.deepcopy(unmodified), parcomp.Plan(precision="fp32"))
    for length in lengths:
        x = torch.randn(3, length, 8)
        got, expected = model(x), unmodified(x)
        assert got.shape == expected.shape
        torch.testing.assert_close(got.cpu(), expected)
        got.sin().sum().backward()
        expected.sin().sum().backward()
        compare_gradients(gradients(model), gradients(unmodified))
