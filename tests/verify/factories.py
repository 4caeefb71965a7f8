"""Factories and rank functions for the tests of verify. None imports transformers, so ranks start quickly."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

#: A name that rich would take for markup.
MARKUP = "[red]mid[x]"


def rank():
    return dist.get_rank() if dist.is_initialized() else None


class Chain(nn.Module):
    """`slope` scales the gradient that flows back from the head, and leaves the loss as it is."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.slope = slope
        self.head = nn.Linear(16, 5)  # first, so that the model's order is not backward's
        self.first = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5))
        self.add_module(MARKUP, nn.Linear(16, 16, bias=False))
        self.unused = nn.Parameter(torch.ones(3))
        self.dropout = 0.25

    def forward(self, x, target):
        hidden = nn.functional.dropout(getattr(self, MARKUP)(self.first(x).tanh()), self.dropout)
        logits = self.head(hidden.detach() + self.slope * (hidden - hidden.detach()))
        return logits, nn.functional.cross_entropy(logits, target)


def example():
    return torch.randn(24, 6), torch.randint(5, (24,))


def sound():
    print("building")
    model = Chain()
    # No seed decides these, so the ranks must be given the reference's.
    model.head.bias.data = torch.tensor(list(os.urandom(5))) / 256
    return model, example()


def wrong_on_ranks():
    print("building")
    return Chain(1.0 if rank() is None else 1.01), example()


class Noisy(Chain):
    def forward(self, x, target):
        return super().forward(x + 0.01 * torch.randn_like(x), target)


class Branching(Chain):
    def forward(self, x, target):
        return super().forward(x if x.sum() > 0 else -x, target)


def noisy():
    return Noisy(), example()


def branching():
    return Branching(), example()


def not_finite():
    return Chain(float("inf")), example()


def ill_conditioned():
    x, target = example()
    return Chain(), (x + 300, target)


def in_bf16():
    x, target = example()
    return Chain().bfloat16(), (x.bfloat16(), target)


def frozen():
    return Chain().requires_grad_(False), example()


def misfed():
    return Chain(), (torch.randn(24, 7), torch.randint(5, (24,)))


def on_meta():
    with torch.device("meta"):
        return Chain(), example()


def no_example():
    return Chain()


def no_model():
    return "a model"


def raising():
    raise KeyError("no such size")


def die_on_rank_1():
    if rank() == 1:
        print("last words", flush=True)
        os._exit(7)
    dist.barrier()


def hang(folder):
    Path(folder, f"pid-{os.getpid()}").touch()
    time.sleep(600)


def hanging():
    if rank() is not None:
        hang(os.environ["PID_FOLDER"])
    return Chain(), example()
