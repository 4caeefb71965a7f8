"""How many buffers the layers share, and how large."""

from dataclasses import replace

import pytest

from parcomp import Plan
from parcomp.runtime.buffers import gradient_buffers, weight_buffers
from parcomp.runtime.storage import Flat, Storage, Unit

SIZES = [(9000, 0, False), (64, 32, True), (0, 64, True), (128, 0, True), (256, 64, True)]
STORAGE = Storage(tuple(Unit("", Flat((), a), Flat((), b), is_layer) for a, b, is_layer in SIZES))
PLAN = Plan(shard=2, precision="bf16", offload="none", prefetch=1, keep_gathered=0, gradient_buffers=2)


@pytest.mark.parametrize(
    ("changes", "weights", "gradients"),
    [
        ({}, (2, 320), (2, 256)),
        ({"prefetch": 2, "gradient_buffers": 1}, (3, 320), (1, 256)),
        ({"prefetch": 9, "gradient_buffers": 9}, (4, 320), (3, 256)),
        ({"keep_gathered": 1}, (2, 128), (2, 256)),
        ({"keep_gathered": 3}, (1, 96), (2, 256)),
        ({"keep_gathered": 5}, (0, 0), (2, 256)),
        ({"shard": 1}, (2, 256), (0, 0)),
        ({"shard": 1, "precision": "fp32"}, (2, 0), (0, 0)),
        ({"shard": 1, "precision": "fp32", "offload": "optimizer"}, (2, 256), (0, 0)),
    ],
)
def test_buffers_are_sized_for_the_layers_that_take_turns_on_them(changes, weights, gradients):
    found = [size(STORAGE, replace(PLAN, **changes)) for size in (weight_buffers, gradient_buffers)]
    assert [(x.count, x.size) for x in found] == [weights, gradients]
