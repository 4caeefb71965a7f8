"""Layers that run as graphs give the same gradients, whatever the loop does between calls.

tests/gpu/test_graphs.py runs the same checks with real CUDA graphs.
"""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn

from parcomp.runtime import recording
from parcomp.runtime.allocator import with_expandable_segments
from tests.models import padded, tiny, tokens
from tests.oracle import Mismatch, Trial, accumulate, compare, gradients, one_batch, two_live_calls
from tests.ranks import on_ranks
from tests.runtime.graphs import replaying


def pair(seed):
    return lambda rank: [tokens(seed + rank), tokens(seed + rank + 7)]


def check_a_loop(**plan):
    """Updates, accumulation, two live calls, a call that never has a backward, and a change of size."""
    with replaying() as seen:
        trial = Trial(tiny(layers=3, tie_word_embeddings=True), precision="fp32", **plan)
        trial.train(*(one_batch(tokens, seed) for seed in range(3)))
        assert seen == [True] * 6
        held = {name: p.grad for name, p in trial.model.named_parameters()}
        before = {name: grad.local.clone() for name, grad in held.items()}
        trial.check(accumulate(pair(10), defer=True))
        trial.check(two_live_calls(pair(20)))
        trial.model(**tokens(30), num_items_in_batch=torch.tensor(30.0))
        trial.check(one_batch(tokens, 31))
        assert seen == [True] * (6 + 12 + 6 + 3 + 6)
        assert all(torch.equal(grad.local, before[name]) for name, grad in held.items())
        seen.clear()
        # The first recording did not pay off, so the next one waits longer.
        for seed in range(6):
            trial.check(one_batch(tokens, seed, length=7))
        assert seen == [True] * 6


def check_changing_masks():
    with replaying():
        trial = Trial(tiny(), precision="fp32")
        for seed, hides in enumerate([False, False, False, True, *[True] * 6, False]):

            def batch(seed, hides=hides):
                made = padded(seed, "right")
                return (
                    made if hides else tokens(seed) | {"attention_mask": torch.ones(3, 11, dtype=torch.int64)}
                )

            trial.check(one_batch(batch, seed))


class Bare(nn.Module):
    """Its inputs and outputs are those of its layers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, y):
        found = []
        for layer in self.layers:
            found.append(x := layer(x).tanh() * y)
        return found


def check_what_the_user_holds():
    torch.manual_seed(0)
    example = torch.randn(4, 16), torch.randn(4, 16)
    with replaying() as seen:
        trial, held = Trial(Bare(), example=example, precision="fp32"), []

        def step(seed, outputs, same=False):
            def run(model, _):
                x, y = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(seed)).unbind()
                x = x.clone().requires_grad_()
                found = model(x, x if same else y.clone().requires_grad_())
                sum(found[i].square().sum() for i in outputs).backward()
                return [*found, x.grad]

            return run

        steps = [step(0, [0, 1, 2], same=True)] * 3 + [step(seed, [0, 1, 2]) for seed in range(8)]
        for each in [*steps, step(9, [1]), step(10, [0, 1, 2])]:
            trial.zero_grad()
            got = trial.run(each)
            trial.check_gradients()
            held.append((got, [x.clone() for x in got]))
    assert seen and all(seen)
    for got, then in held:
        compare("held outputs", dict(enumerate(got)), dict(enumerate(then)))


def check_lent_gradients():
    """An unsharded gradient stays where the graphs wrote it, and moves only if it is still held."""
    torch.manual_seed(0)
    x, y = torch.randn(2, 4, 16).unbind()

    def step(scale):
        return lambda model, _: sum(z.square().sum() for z in model(x * scale, y)).backward()

    with replaying() as seen:
        trial = Trial(Bare(), example=(x, y), precision="fp32")
        weight = trial.model.layers[1].weight
        trial.check(step(1.0))
        trial.check(step(2.0))
        alias = weight.grad.detach()
        place, then = alias.local.data_ptr(), alias.local.clone()
        trial.check(step(3.0))
        assert weight.grad.local.data_ptr() == place != alias.local.data_ptr()
        assert torch.equal(alias.local, then)
        trial.run(step(4.0))  # It adds to the last one.
        trial.check_gradients()
        assert weight.grad.local.data_ptr() != place
    assert seen and all(seen)


def check_the_same_bits(**plan):
    found = []
    for cuda_graphs in ("auto", "none"):
        with replaying() as seen:
            trial = Trial(tiny(), cuda_graphs=cuda_graphs, **plan)
            for seed in range(3):
                trial.zero_grad()
                one_batch(tokens, seed)(trial.model, trial.rank)
        assert bool(seen) == (cuda_graphs == "auto")
        found.append(gradients(trial.model))
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])


@pytest.mark.parametrize(
    ("world", "plan"),
    [(1, {"recompute": 1}), (2, {"shard": 2, "keep_gathered": 1})],
    ids=["one rank", "sharded"],
)
@on_ranks()
def test_a_loop_matches(world, plan):
    check_a_loop(**plan)


@pytest.mark.slow
def test_masks_may_change():
    check_changing_masks()


def test_outputs_and_gradients_are_the_users_own():
    check_what_the_user_holds()


def test_gradients_are_lent():
    check_lent_gradients()


@pytest.mark.parametrize("position", [1, 4], ids=["in forward", "in backward"])
def test_a_call_that_strays_from_its_recording_matches(position):
    torch.manual_seed(0)
    x, y = torch.randn(2, 4, 16).unbind()

    def step(scale):
        return lambda model, _: sum(z.square().sum() for z in model(x * scale, y)).backward()

    with replaying() as seen:
        trial = Trial(Bare(), example=(x, y), precision="fp32")
        trial.check(step(1.0))
        trial.check(step(2.0))
        steps = trial.model.forward._replays._recording.steps
        steps[position] = dataclasses.replace(steps[position], function=None)
        trial.check(step(3.0))
        trial.check(step(4.0))
    assert seen == [True] * position + [False]


@pytest.mark.slow
def test_graphs_change_no_bit():
    check_the_same_bits(precision="bf16", reduce="bf16")


class Sided(nn.Linear):
    """It has a second result. With `scans`, it has an operator that is never captured."""

    def __init__(self, scans):
        super().__init__(16, 16)
        self.scans = scans

    def forward(self, x):
        h = super().forward(x).tanh()
        h = h.cumsum(-1) if self.scans else h
        return x + h, h.exp()


class TwoKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Sided(scans=i < 3) for i in range(5))

    def forward(self, x):
        sides = []
        for layer in self.layers:
            x, side = layer(x)
            sides.append(side)
        return x, sides


def test_a_backward_from_some_outputs_matches():
    """Its code has more kinds of layer, so the same names are other layers' functions."""
    torch.manual_seed(0)
    x = torch.randn(4, 16)

    def step(used):
        def run(model, _):
            last, sides = model(x)
            (last.sum() + sum(sides[i].sum() for i in used)).backward()

        return run

    with replaying() as seen:
        trial = Trial(TwoKinds(), example=(x,), precision="fp32")
        for used in ([1], [1], [1], range(5), range(5), [1]):
            trial.check(step(used))
    assert seen and all(seen)


def test_the_checks_notice_an_input_that_is_not_copied():
    with mock.patch.object(recording.Playback, "_fill", lambda *_: True), pytest.raises(Mismatch):
        check_what_the_user_holds()


class FillsWithATensor(nn.Module):
    """On a GPU, torch reads that tensor on the host, which ends a capture."""

    def forward(self, x):
        return x.masked_fill(x < 0, x.detach().mean())


@pytest.mark.parametrize("unfit", [nn.Dropout, FillsWithATensor])
def test_layers_that_draw_or_wait_for_the_device_are_not_recorded(unfit):
    model = Bare()
    model.layers = nn.ModuleList(nn.Sequential(layer, unfit()) for layer in model.layers)
    x = torch.randn(4, 16)
    with replaying() as seen:
        trial = Trial(model, example=(x, x.clone()))
        for _ in range(3):
            sum(trial.model(x, x.clone())).sum().backward()
    assert not seen


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:512", "max_split_size_mb:512,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_the_users_allocator_settings_stand(given, wanted):
    assert with_expandable_segments(given) == wanted
