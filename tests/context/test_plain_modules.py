"""Whatever mixes tokens is given all of them, and ranks that share a call must be given the same one."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp.runtime.context import Context
from tests.context.test_language_models import account, slow
from tests.oracle import Mismatch, Trial, backward_through
from tests.partition.test_plain_modules import Mixers, clipping
from tests.ranks import on_ranks
from tests.runtime.lazy import Race, lazy_streams
from tests.training.plain_models import WIDTH, Mlp, build, call, draw
from tests.training.watching import from_every_rank


def attend(x, gains, **options):
    heads = x.unflatten(-1, (4, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads.tanh(), **options).transpose(1, 2).flatten(2)


def by_hand(x, gains):
    scores = (x @ x.transpose(1, 2)) / 8 + torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
    return scores.softmax(-1) @ x


def convolve(x, gains):
    return F.conv1d(F.pad(x.transpose(1, 2), (1, 0)), gains[:, None], groups=32).transpose(1, 2)


def sorted_rows(x, gains):
    flat = x.flatten(0, 1)
    order = flat[:, 0].argsort()
    return torch.zeros_like(flat).index_copy(0, order, flat[order].cumsum(0)).view(x.shape)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


# Each with the operators that it is gathered for.
MIXES = {
    "running sum": (lambda x, gains: x.cumsum(1) / x.shape[1], "aten.cumsum"),
    "mean": (lambda x, gains: x - x.mean(1, keepdim=True), "aten.mean"),
    "softmax": (lambda x, gains: x.softmax(1), "aten.softmax"),
    "flip": (lambda x, gains: x * x.flip(1), "aten.flip"),
    "last token": (lambda x, gains: x * x[:, -1:], "aten.slice"),
    "convolution": (convolve, "aten.pad"),
    "sorted rows": (sorted_rows, "aten.argsort"),
    "a backward that clips": (clipping, "tests.clipping"),
    "a Function that clips": (lambda x, gains: Clipped.apply(x), "parcomp_trace.own_backward"),
    "attention by hand": (by_hand, "aten.matmul"),
    "attention with a dense mask": (
        lambda x, gains: attend(x, gains, attn_mask=x[:, None, None, :, 0].expand(-1, 1, x.shape[1], -1)),
        "aten.scaled_dot_product_attention",
    ),
    "attention": (attend, None),
    "causal attention": (lambda x, gains: attend(x, gains, is_causal=True), None),
    "positions": (lambda x, gains: x * torch.arange(x.shape[1])[:, None].cos(), None),
    "no padding of zeros": (lambda x, gains: x / x.square().sum(-1, keepdim=True).sqrt(), None),
    "tokens first": (
        lambda x, gains: x.transpose(0, 1).flatten(0, 1).tanh().view(-1, len(x), 32).transpose(0, 1),
        "aten.reshape",
    ),
}


def all_at_once(x, gains):
    for name in ("running sum", "convolution", "a backward that clips", "attention by hand", "positions"):
        x = x + MIXES[name][0](x, gains).tanh()
    return x


def of_length(length):
    def step(model, data_rank):
        generator = torch.Generator().manual_seed(data_rank)
        x = torch.randn(3, length, WIDTH, generator=generator, requires_grad=True)
        backward_through(output := model(x))
        return output.detach(), x.grad

    return step


@on_ranks(2)
def test_operators_that_mix_tokens_are_gathered_for_and_named():
    trial = Trial(build(Mixers, mix=all_at_once), example=draw(Mixers, 0), cp=2)
    trial.check(of_length(7), of_length(12))
    assert "aten.cumsum reads all tokens, gathered, in layers.*" in account(trial.model)


@slow
@pytest.mark.parametrize("plan", [{"cp": 3}, {"cp": 2, "tp": 2, "recompute": "full"}], ids=str)
@pytest.mark.parametrize("name", MIXES)
def test_each_way_to_mix_tokens(ranks, name, plan):
    ranks.run(plan["cp"] * plan.get("tp", 1), check_mix, name, plan)


def check_mix(name, plan):
    mix, gathered = MIXES[name]
    trial = Trial(build(Mixers, mix=mix), example=draw(Mixers, 0), **plan)
    trial.check(of_length(7), of_length(12), of_length(2))
    assert gathered is None or f"{gathered} reads all tokens" in account(trial.model)
    assert ("all tokens" in account(trial.model)) == bool(gathered)


@slow
@on_ranks(4)
def test_a_call_of_one_token_and_ranks_that_hold_only_padding():
    def mix(x, gains):
        return attend(x, gains, is_causal=bool(x.shape[1] != 1)) * gains[:, 0]

    plan = {"cp": 4, "cp_attention": "gather", "offload": "activations", "recompute": "none"}
    trial = Trial(build(Mixers, mix=mix), example=draw(Mixers, 0), **plan)
    trial.check(of_length(3), of_length(1))


class Experts(nn.Module):
    """Two of four experts for each token, with one flaw that makes a token depend on the others."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.router, self.gains = flaw, nn.Linear(WIDTH, 4), nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, choices = self.router(flat).softmax(-1).topk(2)
        experts, order = choices.reshape(-1).sort()
        rows = flat[order // (3 if self.flaw == "other tokens" else 2)] * self.gains[experts]
        if self.flaw == "a running sum":
            rows = rows.cumsum(0)
        elif self.flaw == "a place in the order":
            rows = rows * torch.arange(flat.shape[0] * 2)[:, None].cos()
        elif self.flaw == "a load":
            rows = rows * experts.float().histc(4, 0, 3)[experts, None]
        elif self.flaw == "a slot's number":
            rows = rows * order[:, None].cos()
        if self.flaw != "left sorted":
            rows = torch.empty_like(rows).index_copy(0, order, rows)
        return (rows.view(-1, 2, WIDTH) * weights[..., None]).sum(1).view(x.shape)


@slow
@pytest.mark.parametrize(
    "flaw",
    [
        None,
        "other tokens",
        "a running sum",
        "a place in the order",
        "a load",
        "a slot's number",
        "left sorted",
    ],
)
@on_ranks(2)
def test_experts_run_on_a_share_only_where_each_token_is_by_itself(flaw):
    trial = Trial(build(Experts, flaw=flaw), example=draw(Mixers, 0), cp=2)
    trial.check(of_length(7), of_length(12))
    assert ("all tokens" in account(trial.model)) == bool(flaw)


class Classifier(Mixers):
    """Its losses cannot be fused with their head."""

    def forward(self, x, labels):
        logits, labels = super().forward(x).flatten(0, 1), labels.flatten()
        options = {"label_smoothing": 0.1}, {"reduction": "sum"}, {"weight": torch.arange(WIDTH) + 1.0}
        return [F.cross_entropy(logits, labels, ignore_index=1, **given) for given in options]


@slow
@on_ranks(3)
def test_a_loss_that_is_not_fused_is_summed_over_shares_unless_its_classes_are_weighted():
    x, labels = torch.randn(2, 7, WIDTH), torch.randint(3, (2, 7))
    trial = Trial(build(Classifier, mix=MIXES["positions"][0]), example=(x, labels), cp=3)

    def step(model, data_rank):
        backward_through(losses := model(x, labels))
        return losses

    trial.check(step)
    forward = trial.model.generated_code.split("def head_forward")[1].split("def ")[0]
    assert (forward.count("cp.sum_shares("), forward.count("cp.gather_tokens(")) == (2, 1)


class Dropping(nn.Module):
    """Dropout on a share of the tokens and on all of them. It shows and replays its masks."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, given=None):
        masks = []

        def drop(y):
            masks.append(F.dropout(torch.ones_like(y), 0.25) if given is None else given[len(masks)])
            return y * masks[-1]

        return drop(self.down(drop(self.up(x).tanh())).roll(1)).roll(1), masks


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=slow)])
@on_ranks(4)
def test_masks_agree_where_values_are_whole_and_differ_between_shares(tp):
    x, pins = torch.randn(4, 64, 32), {"up": "column", "down": "row"} if tp > 1 else None
    trial = Trial(build(Dropping), example=(x,), cp=2, tp=tp, split=pins, recompute="full")
    torch.manual_seed(dist.get_rank())  # Ranks of one group need no common seed.
    output, masks = trial.model(x)
    backward_through(output)
    everyone = from_every_rank([tensor.detach() for tensor in (output, *masks)])
    for rank, seen in enumerate(everyone):
        assert all(map(torch.equal, seen, everyone[rank - rank % (2 * tp)]))
    trial.oracle.run(lambda model, rank: backward_through(model(x, everyone[2 * tp * rank][1:])[0]))
    trial.check_gradients()
    parts = [
        part for seen in everyone[:: 2 * tp] for chunk in seen[1].chunk(4, 1) for part in chunk.chunk(2, 2)
    ]
    for first, second in itertools.combinations(parts, 2):
        assert abs((first == second).float().mean() - (0.75**2 + 0.25**2)) < 0.06


@on_ranks(2)
def test_what_cannot_be_split_is_refused_and_so_are_calls_that_differ():
    with pytest.raises(parcomp.PlanError, match=r"cp=2 splits the sequence of a call.*example="):
        parcomp.compile(build(Mlp), parcomp.Plan(cp=2))
    with pytest.raises(parcomp.PlanError, match=r"cp=2 splits the sequence, and parcomp finds none"):
        parcomp.compile(build(Mlp), parcomp.Plan(cp=2), example=draw(Mlp, 0))
    trial = Trial(build(Mixers, mix=MIXES["positions"][0]), example=draw(Mixers, 0), cp=2)
    x, rank = draw(Mixers, 0)[0], dist.get_rank()
    for own, cause in ((x + rank, "the values of x"), (x[:, : 6 + rank], "their shapes")):
        with pytest.raises(parcomp.ParcompError, match=rf"ranks 0 and 1 .* \(cp=2\), and differ in {cause}"):
            trial.model(own)
    with pytest.raises(parcomp.ParcompError, match="differ in the values of the gradient of output 0"):
        (trial.model(x) * (1 + rank)).sum().backward()
    trial.check(call(Mixers))


@slow
@on_ranks(3)
def test_heads_that_do_not_divide_are_refused_where_the_plan_asks_for_them():
    with pytest.raises(parcomp.PlanError, match=r"needs cp=3 to divide the 4 heads .* in layers\.0\. Use"):
        parcomp.compile(
            build(Mixers, mix=attend), parcomp.Plan(cp=3, cp_attention="heads"), example=draw(Mixers, 0)
        )


@pytest.mark.parametrize("method", ["heads", pytest.param("gather", marks=slow)])
@on_ranks(2)
def test_the_waits_for_exchanges_are_enough_and_needed(method):
    """On simulated streams, which run nothing until they are waited for."""
    model = build(Mixers, mix=MIXES["causal attention"][0])
    trial = Trial(model, example=draw(Mixers, 0), cp=2, cp_attention=method)
    trial.check(of_length(7))

    def lazily(model, data_rank):
        with lazy_streams(model) if model is trial.model else contextlib.nullcontext():
            return of_length(7)(model, data_rank)

    trial.check(lazily)
    with mock.patch.object(Context, "wait"), pytest.raises((Mismatch, Race)):
        trial.check(lazily)


@on_ranks(2)
def test_an_empty_sequence_runs_whole():
    trial = Trial(build(Mixers, mix=MIXES["positions"][0]), example=draw(Mixers, 0), cp=2)
    for length in (7, 0, 7):
        trial.check(of_length(length))
