"""Models for `parcomp rehearse package.module:factory`."""

import torch
from torch import nn

from tests.models import tiny, with_lora


class Scaled(nn.Module):
    """No reset_parameters() gives `scale` a value, and the output is no loss."""

    def __init__(self, scale):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.scale = nn.Parameter(torch.full((16,), scale))

    def forward(self, x):
        return self.layers(x) * self.scale


def scaled():
    return Scaled(2.0), (torch.randn(3, 37, 16),)


def adapted():
    return with_lora(tiny(layers=1))


def overflowing():
    return Scaled(torch.inf), (torch.randn(3, 37, 16),)
