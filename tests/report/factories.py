"""Small plain models, which trace in a fraction of the time of a transformers one."""

import ctypes

import torch
from torch import nn

#: Rich's markup, an escape sequence that clears the screen, and a line break.
HOSTILE = "[bold]head[/x]\x1b[2J\n"


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.drop = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh()))


class Stack(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(4)))
        self.add_module(HOSTILE, nn.Linear(width, 1))

    def forward(self, x):
        return getattr(self, HOSTILE)(self.blocks(x)).square().mean()


def stack(dropout=0.0):
    return Stack(16, dropout), (torch.randn(4, 64, 16),)


def talkative():
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    return stack()


def enormous():
    """Its weights would take 32 GiB, and its head is tied."""
    model = Stack(2**14)
    model.twin = nn.Linear(2**14, 1)
    model.twin.weight = getattr(model, HOSTILE).weight
    return model, (torch.randn(2, 8, 2**14),)


def reading_its_weights():
    model, example = stack()
    model.scale = model.blocks[0].up.weight.abs().max().item()
    return model, example
