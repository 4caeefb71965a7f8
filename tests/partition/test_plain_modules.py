"""Modules that nobody wrote a plan for: unfamiliar operators, users' rules, buffers and dropout."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import parcomp
from tests.oracle import Trial, backward_through, compare, weights
from tests.ranks import on_ranks
from tests.training.plain_models import (
    WIDTH,
    ConvNet,
    FewRows,
    InPlace,
    Mlp,
    OnVectors,
    Reordered,
    RunningBuffers,
    TiedLinears,
    Zipped,
    build,
    call,
    draw,
)
from tests.training.watching import from_every_rank


@pytest.mark.parametrize("kind", [Mlp, ConvNet, InPlace, RunningBuffers, Reordered, Zipped, TiedLinears])
@on_ranks(2)
def test_module_matches_in_outputs_buffers_gradients_and_weights(kind):
    trial = Trial(build(kind), example=draw(kind, 99, rows=5), tp=2, recompute="full")
    trial.train(call(kind, 1), call(kind, 2))


@on_ranks(4)
def test_weights_of_few_rows_load_and_export_bit_for_bit():
    trial = Trial(build(FewRows), example=draw(FewRows, 0), shard=2, tp=2, split={"layers.[01]": "column"})
    other = build(FewRows, seed=1).state_dict()
    trial.model.load_state_dict(other)
    compare("weights", weights(trial.model), dict(other), dict.fromkeys(other, 0))
    trial.oracle.model.load_state_dict(other)
    trial.train(call(FewRows))


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.up, self.down, self.mix = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH), mix
        self.gains = nn.Parameter(torch.randn(32, 2))

    def forward(self, x):
        return x + self.down(self.mix(self.up(x), self.gains))


class Mixers(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.layers = nn.ModuleList(Block(mix) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, 7, WIDTH, requires_grad=True),)


def report(trial):
    text = trial.model.generated_code.split("# Tensor parallelism:")[1].split("import")[0]
    return " ".join(text.replace("#", "").split())


def spectral(x, gains):
    return torch.fft.irfft(torch.fft.rfft(x, dim=-1), n=32, dim=-1).roll(1, 1) * gains.roll(1, 0)[:, 0]


@on_ranks(2)
def test_an_operator_without_a_rule_runs_replicated_and_is_named():
    trial = Trial(build(Mixers, mix=spectral), example=draw(Mixers, 0), tp=2)
    trial.train(call(Mixers))
    assert "aten.roll has no rule, and runs replicated in layers.0" in report(trial)
    assert "replicated, since its operator has no rule: layers.*.gains" in report(trial)


def define(name, function, derivative):
    operator = torch.library.custom_op(f"tests::{name}", function, mutates_args=())
    operator.register_fake(lambda x, gains: torch.empty_like(x))
    operator.register_autograd(
        derivative, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return lambda x, gains: operator(x, gains), operator


def affine(x: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    return x * gains[:, 0] + gains[:, 1]


def affine_derivative(ctx, grad):
    x, gains = ctx.saved_tensors
    return grad * gains[:, 0], torch.stack([(grad * x).sum((0, 1)), grad.sum((0, 1))], dim=1)


# It clips its gradient, so the sum of its derivatives of addends is not its derivative of their sum.
clipping, _ = define("clipping", affine, lambda ctx, grad: affine_derivative(ctx, grad.clamp(-0.1, 0.1)))
ruled, RULED = define("ruled", affine, affine_derivative)
misruled, MISRULED = define("misruled", affine, affine_derivative)


@on_ranks(2)
def test_another_librarys_backward_is_given_whole_gradients():
    Trial(build(Mixers, mix=clipping), example=draw(Mixers, 0), tp=2).check(call(Mixers))


@on_ranks(2)
def test_a_registered_rule_lets_the_split_pass_through():
    parcomp.register_rule(RULED, "... n, n _ -> ... n")
    trial = Trial(build(Mixers, mix=ruled), example=draw(Mixers, 0), tp=2)
    trial.train(call(Mixers))
    assert "no rule" not in report(trial)
    assert trial.model.layers[0].gains.local.numel() == 32


@pytest.mark.parametrize(
    ("factors", "cause"),
    [("b n, n _ -> b n", "more dimensions"), ("... n, _ n -> ... n", "'n' is both 32 and 2")],
)
@on_ranks(2)
def test_a_rule_that_does_not_fit_its_call_is_refused(factors, cause):
    parcomp.register_rule(torch.ops.tests.misruled, factors)
    with pytest.raises(parcomp.PlanError, match=rf"tests\.misruled.*{cause}"):
        parcomp.compile(build(Mixers, mix=misruled), parcomp.Plan(tp=2), example=draw(Mixers, 0))


@pytest.mark.parametrize(
    ("operator", "factors", "options", "message"),
    [
        (affine, "a, a -> a", {}, "custom_op"),
        (torch.ops.aten.linear, "k, n k, n -> n", {}, "parcomp's own"),
        (MISRULED, "... n, n _", {}, "cannot be read"),
        (MISRULED, "... n -> ... n", {}, "tensor arguments: x, gains"),
        (MISRULED, "... n, n _ -> ... n", {"summed": "k"}, "summed='k'"),
        (MISRULED, "... n, n _ -> ... n", {"added": "bias"}, "gains, x"),
        (MISRULED, "... n, n _ -> ... n", {"whole": ["n"]}, "takes text"),
    ],
)
def test_a_malformed_rule_is_refused(operator, factors, options, message):
    with pytest.raises(parcomp.ParcompError, match=message):
        parcomp.register_rule(operator, factors, **options)


class ThreeDropouts(nn.Module):
    """Dropout on split features, on a rank's rows and on a whole value. It shows and replays its masks."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)

    def forward(self, x, given):
        masks = []

        def drop(y):
            masks.append(F.dropout(torch.ones_like(y), 0.25) if given is None else given[len(masks)])
            return y * masks[-1]

        x = self.norm(x + drop(self.down(drop(self.up(self.norm(x)).tanh()))))
        return drop(x.roll(1)).roll(1), masks


class Dropping(OnVectors):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([ThreeDropouts()])

    def forward(self, x, given=None):
        return self.layers[0](x, given)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_masks_agree_where_values_are_replicated_and_differ_where_they_are_split(ranks, recompute):
    ranks.run(4, check_masks, recompute)


def check_masks(recompute):
    x = torch.randn(128, 32)
    pins = {"*.up": "column", "*.down": "row"}
    trial = Trial(
        build(Dropping), example=(x,), shard=2, tp=2, recompute=recompute, split=pins, precision="fp32"
    )
    torch.manual_seed(dist.get_rank())  # Ranks of one group need no common seed.
    output, masks = trial.model(x)
    backward_through(output)
    assert trial.model.generated_code.count("= draw(own=True)") == 2
    assert trial.model.generated_code.count("= draw()") == 1

    everyone = from_every_rank([tensor.detach().cpu() for tensor in (output, *masks)])
    assert all(torch.equal(a, b) for rank in (0, 2) for a, b in zip(*everyone[rank : rank + 2], strict=True))
    trial.oracle.run(lambda model, rank: backward_through(model(x, everyone[2 * rank][1:])[0]))
    trial.check_gradients()
    for index, dim in ((1, 1), (2, 0)):
        parts = [part for rank in (0, 2) for part in everyone[rank][index].chunk(2, dim)]
        for first, second in itertools.combinations(parts, 2):
            assert abs((first == second).float().mean() - (0.75**2 + 0.25**2)) < 0.06
    assert not torch.equal(everyone[0][3], everyone[2][3])
