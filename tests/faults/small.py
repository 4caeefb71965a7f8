"""A model that every plan can split and that traces fast, and ways to break a pass at a chosen place."""

import contextlib
import itertools
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp.runtime.mesh import join_world
from parcomp.runtime.weights import Weights

VOCAB, WIDTH = 23, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Small(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, ids, targets):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def batch(seed, rows=4, length=8):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randint(VOCAB, (rows, length), generator=generator) for _ in range(2))


def compiled(timeout=None, **plan):
    return parcomp.compile(Small(), parcomp.Plan(**plan), example=batch(0), timeout=timeout)


def set_timeout(seconds):
    """Once all is traced, which can take a busy machine longer than a test should wait."""
    dist.barrier()
    join_world(seconds)


def step(seed=0, **sizes):
    def run(model, data_rank):
        loss = model(*batch(10 * seed + data_rank, **sizes))
        loss.backward()
        return loss.detach()

    return run


@contextlib.contextmanager
def before_unit(count, action):
    """Does `action` where generated code asks for a unit's weights, after it has asked `count` times."""
    wait, counter = Weights.wait, itertools.count()

    def waiting(self, unit):
        if next(counter) == count:
            action()
        return wait(self, unit)

    with mock.patch.object(Weights, "wait", waiting):
        yield


def raising(error):
    def action():
        raise error

    return action


def wait_for(path, seconds=200):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.02)
