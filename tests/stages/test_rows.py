"""Microbatches never change a result: what mixes the batch's rows runs once, or the call stays whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp import Plan, PlanError
from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks
from tests.stages.test_language_models import account, slow
from tests.training.plain_models import WIDTH, build, linears

INSIDE, AFTERWARDS, WHOLE = "1F1B", "until backward().", "one microbatch"


class Around(nn.Module):
    def __init__(self, before=None, between=None, after=None, penalised=False):
        super().__init__()
        self.layers = linears(2)
        self.before, self.between, self.after = before, between, after
        self.penalised = penalised

    def forward(self, x):
        h = self.layers[0](self.before(x) if self.before else x).tanh()
        h = self.layers[1](self.between(h) if self.between else h)
        if self.penalised:
            return h.square().mean() + self.layers[0].weight.square().sum()
        return self.after(h, x) if self.after else h.square().mean()


def rows_of(x):
    return torch.arange(x.shape[0])


def sequence_first(h):
    flat = h.transpose(0, 1).reshape(-1, WIDTH).softmax(-1)
    return flat.reshape(h.shape[1], h.shape[0], WIDTH).transpose(0, 1)


def targets(x):
    return x.argmax(-1).masked_fill(x[..., 0] > 0, -100).flatten()


CASES = {
    "a mean": ({}, INSIDE),
    "inputs centred over the batch": ({"before": lambda x: x - x.mean(0)}, INSIDE),
    "a row's number as an input": ({"before": lambda x: x + rows_of(x)[:, None, None]}, INSIDE),
    "the batch inside a flat dimension": ({"between": sequence_first}, INSIDE),
    "a function of the mean": ({"after": lambda h, x: F.mse_loss(h, x).sqrt() / x.shape[0]}, INSIDE),
    "a plain cross-entropy": (
        {"after": lambda h, x: F.cross_entropy(h.sin().flatten(0, 1), targets(x))},
        INSIDE,
    ),
    "a squeeze": ({"after": lambda h, x: h.sum(-1, keepdim=True).squeeze().sum(1).square().sum()}, INSIDE),
    "a mean of nothing": ({"after": lambda h, x: (h - 100).relu().square().mean().sqrt()}, INSIDE),
    "a norm of groups": ({"between": lambda h: F.group_norm(h, 2)}, INSIDE),
    "a weight's penalty": ({"penalised": True}, "another way than through the batch's rows"),
    "two sums": ({"after": lambda h, x: h.mean() * h.square().mean()}, AFTERWARDS),
    "a contrastive loss": (
        {"after": lambda h, x: F.cross_entropy(h[:, 0] @ h[:, 1].T, rows_of(x))},
        AFTERWARDS,
    ),
    "a weighted cross-entropy": (
        {"after": lambda h, x: F.cross_entropy(h.flatten(0, 1), targets(x), torch.arange(1.0, WIDTH + 1))},
        AFTERWARDS,
    ),
    "a choice for each row": ({"after": lambda h, x: h[rows_of(x), x[:, 0, 0].gt(0).long()]}, AFTERWARDS),
    "rows and a loss": ({"after": lambda h, x: (h.transpose(0, 1), h.sum())}, AFTERWARDS),
    "a norm over the batch": ({"between": lambda h: h - h.mean(0)}, WHOLE),
    "rows in reverse": ({"between": lambda h: h.flip(0)}, WHOLE),
    "a division by the batch": ({"between": lambda h: h / h.shape[0]}, WHOLE),
    "the first row": ({"between": lambda h: h * h[:1]}, WHOLE),
    "a reshape across rows": ({"between": lambda h: h + h.transpose(0, 1).reshape(h.shape)}, WHOLE),
}
IN_CI = ("inputs centred over the batch", "a contrastive loss", "a norm over the batch")


def vectors(rows):
    return torch.randn(rows, 4, WIDTH, generator=torch.Generator().manual_seed(rows))


def step(rows):
    def run(model, _):
        backward_through(outputs := model(vectors(rows)))
        return outputs

    return run


@pytest.mark.filterwarnings("ignore:this call runs as one microbatch")
@pytest.mark.parametrize("name", [x if x in IN_CI else pytest.param(x, marks=slow) for x in CASES])
@on_ranks(2)
def test_the_result_is_the_unsplit_calls(name):
    parts, expected = CASES[name]
    trial = Trial(build(Around, **parts), example=(vectors(5),), pp=2)
    trial.check(step(5), step(11))
    assert expected in account(trial.model)


@on_ranks(2)
def test_a_model_that_mixes_rows_says_so():
    model, example = build(Around, **CASES["rows in reverse"][0]), (vectors(5),)
    with pytest.raises(PlanError, match=r"microbatches=2 might change the result, since aten.flip"):
        parcomp.compile(model, Plan(pp=2, microbatches=2), example=example)
    with pytest.raises(PlanError, match="Pass compile an example="):
        parcomp.compile(model, Plan(pp=2))
    with pytest.warns(UserWarning, match="runs as one microbatch.*aten.flip"):
        parcomp.compile(model, Plan(pp=2), example=example)


@slow
@on_ranks(2)
def test_running_statistics_reach_every_rank():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(4)) for _ in range(2)))
    Trial(model, example=(vectors(5),), pp=2, microbatches=1).check(step(5), step(3))


class Skipping(nn.Module):
    """The last stage reads a value of the first with no gradient, and a number for each row."""

    def __init__(self):
        super().__init__()
        self.layers = linears(4)

    def forward(self, x):
        first = self.layers[0](x).tanh()
        h, numbers = first, first[:, 0, 0]
        for layer in self.layers[1:]:
            h = layer(h).tanh()
        return ((h - first.detach()).square().mean((1, 2)) + numbers).sum()


@slow
@on_ranks(2)
def test_values_skip_stages_and_an_example_may_have_one_row():
    trial = Trial(build(Skipping), example=(vectors(1),), pp=2, microbatches=5)
    trial.check(step(5), step(1))
    assert INSIDE in account(Trial(build(Skipping), example=(vectors(2),), pp=2).model)


@slow
@on_ranks(2)
def test_an_input_that_changes_before_backward_is_refused_by_every_stage():
    model, x = build(Around, after=lambda h, _: h), vectors(3)
    output = parcomp.compile(model, Plan(pp=2), example=(x,))(x)
    x.zero_()
    with pytest.raises(parcomp.ParcompError, match="changed in place"):
        output.sum().backward()


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = linears(4)

    def forward(self, x, again=False):
        for layer in (*self.layers, *self.layers[: 2 * again]):
            x = layer(x).tanh()
        return x.square().mean()


@slow
@pytest.mark.parametrize("plan", [{}, {"shard": 2, "keep_gathered": 0}], ids=str)
@on_ranks(4)
def test_a_layer_that_a_later_stage_calls_again_is_tied(plan):
    model = parcomp.compile(build(Reusing), Plan(pp=2, **plan), example=(vectors(5),))
    with pytest.raises(PlanError, match=r"reads the weights of layers\.0 in stage 1"):
        model(vectors(5), again=True)
    trial = Trial(build(Reusing), example=(vectors(5), True), pp=2, **plan)
    for again in (lambda _: True, lambda _: False, bool):
        trial.check(lambda model, rank, again=again: model(vectors(3 + rank), again(rank)).backward())
