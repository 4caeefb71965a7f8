"""Dropout is reproducible, independent between ranks, layers and calls, and replayed by recomputation."""

import itertools

import pytest
import torch

import parcomp
from tests.models import tiny, tokens
from tests.oracle import Trial, backward_through, compare, compare_gradients, gradients
from tests.ranks import on_ranks
from tests.training.plain_models import ShownDropout, build, draw
from tests.training.watching import from_every_rank

GPT2_DROPOUT = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}


def check_backward_uses_the_masks_of_forward(**plan):
    """Returns this rank's masks from two live calls and a later one."""
    trial, (x,) = Trial(build(ShownDropout), **plan), draw(ShownDropout, 0, rows=64)
    torch.manual_seed(1)
    calls = [trial.model(x), trial.model(x)]
    for output, _ in calls:
        backward_through(output)
    calls.append(trial.model(x))
    masks = from_every_rank([drawn.cpu() for _, drawn in calls])

    def replay(model, rank):
        for drawn in masks[rank][:2]:
            backward_through(model(x, drawn)[0])

    trial.oracle.run(replay)
    trial.check_gradients()
    every_mask = [mask for of_rank in masks for of_call in of_rank for mask in of_call]
    for mask in every_mask:
        torch.testing.assert_close(mask.unique(), torch.tensor([0, 1 / 0.75]))
        assert abs((mask == 0).float().mean() - 0.25) < 0.07  # five standard deviations
    for first, second in itertools.combinations(every_mask, 2):
        assert abs((first == second).float().mean() - (0.75**2 + 0.25**2)) < 0.08
    return torch.stack(masks[trial.rank])


def seeded_steps(model, seed):
    """The losses and gradients of two calls on one batch, which is the same on every rank."""
    model.zero_grad()
    torch.manual_seed(seed)
    losses = []
    for _ in range(2):
        loss = model(**tokens(0)).loss
        loss.backward()
        losses.append(loss.detach().cpu())
    return torch.stack(losses), gradients(model)


@on_ranks(2)
def test_masks_are_independent_and_the_same_under_every_recompute():
    first, *others = (
        check_backward_uses_the_masks_of_forward(shard=2, recompute=r) for r in ("none", "full", 1)
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("world", "family", "options"), [(2, "gpt2", GPT2_DROPOUT), (1, "llama", {"attention_dropout": 0.3})]
)
@on_ranks()
def test_seeded_calls_repeat_and_recompute_replays_them(world, family, options):
    keeping, recomputing = (
        parcomp.compile(tiny(family, **options), parcomp.Plan(shard=world, recompute=recompute))
        for recompute in ("none", "full")
    )
    losses, expected = seeded_steps(keeping, 1)
    for model in (keeping, recomputing):
        again, got = seeded_steps(model, 1)
        compare("losses", {"loss": again}, {"loss": losses})
        compare_gradients(got, expected)
    drawn = torch.cat([*from_every_rank(losses), seeded_steps(keeping, 2)[0]])
    assert len(drawn.unique()) == len(drawn)


@on_ranks(1)
def test_channel_dropout_at_its_default_rate():
    model = parcomp.compile(torch.nn.Sequential(torch.nn.Conv2d(1, 64, 1), torch.nn.Dropout2d()))
    output = model(torch.randn(8, 1, 3, 3))
    output.sum().backward()
    kept = output.flatten(2).ne(0).all(2)
    assert abs(kept.float().mean() - 0.5) < 0.11  # five standard deviations
    torch.testing.assert_close(gradients(model)["0.bias"], kept.sum(0) * 9 * 2.0)
