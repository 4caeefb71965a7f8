"""Kinds of code that torch.export alone would lose or refuse: each matches eager, or is refused by name."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import Function

import parcomp
from tests import sweep
from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks
from tests.training.plain_models import OnVectors, build, call, draw, linears


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class ClipGradient(Function):
    """Not linear in the gradient, so it shows one that was scaled or split on its way here."""

    @staticmethod
    def forward(x, bound=0.3):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.bound = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-ctx.bound, ctx.bound), None


class Several(Function):
    """It takes a weight, keeps a size, and has results that take no gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        y, sign = x @ weight, x.sign()
        ctx.save_for_backward(x, weight)
        ctx.mark_non_differentiable(sign)
        ctx.shape = x.shape
        return y, x.argmax(1, keepdim=True), sign, y.sum(0)

    @staticmethod
    def backward(ctx, gradient, _, of_sign, of_sum):
        x, weight = ctx.saved_tensors
        gradient = gradient + 2 * of_sum.expand(ctx.shape) + of_sign
        return gradient @ weight.t() if ctx.needs_input_grad[0] else None, x.t() @ gradient / ctx.shape[0]


class CallsAModule(Function):
    """None of its arguments takes a gradient, so the module's weights get none through it."""

    @staticmethod
    def forward(ctx, x, module):
        return module(x)


clip_gradient = ClipGradient.apply


class UsesFunctions(OnVectors):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = linears(3), 0.5

    def forward(self, x):
        x = Reverse.apply(self.layers[0](x), self.scale) + CallsAModule.apply(x, self.layers[0])
        x = clip_gradient(Reverse.apply(self.layers[1](x), 3.0) * 4).add_(1)
        y, index, sign, total = Several.apply(x, self.layers[2].weight)
        return y * sign + index, total


@pytest.mark.parametrize("recompute", ["none", "full"])
@on_ranks(2)
def test_autograd_functions_keep_their_own_backward(recompute):
    trial = Trial(build(UsesFunctions), shard=2, recompute=recompute)
    trial.check(call(UsesFunctions), call(UsesFunctions, 1))
    trial.check(lambda model, rank: backward_through(model(*draw(UsesFunctions, rank, rows=5))[1]))
    for model in trial.models:
        model.scale = 2.0
    trial.check(call(UsesFunctions))


class Passes(Function):
    @staticmethod
    def forward(ctx, x, note):
        ctx.note = note
        ctx.save_for_backward(x)
        return x.clone()


class ScaleOnClass(Passes):
    scale = 2.0

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ScaleOnClass.scale, None


class IgnoresGradient(Passes):
    @staticmethod
    def backward(ctx, gradient):
        return torch.ones_like(gradient), None


class TakesNotes(Passes):
    @staticmethod
    def backward(ctx, gradient):
        ctx.note.append(1)
        return gradient, None


class WritesToSaved(Passes):
    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient), None


class DrawsInBackward(Passes):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * random.random(), None


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def writes_to_a_wider_out(x):
    return x * torch.cumsum(x.detach(), 1, out=torch.empty_like(x, dtype=torch.float64))


def changes_what_is_kept(x):
    note = torch.ones(3)
    return TakesNotes.apply(x, note) * note.mul_(2)


def rescales_a_draw(x):
    chance = torch.rand([])
    chance.view(1).sub_(0.5)
    return -x if chance < 0.0 else x


REFUSALS = {
    "'scale' on its class": lambda x: ScaleOnClass.apply(x, None),
    "not made from those it is given": lambda x: IgnoresGradient.apply(x, None),
    "TakesNotes.*changes what it is given": lambda x: TakesNotes.apply(x, []),
    "WritesToSaved.*changes what it is given": lambda x: WritesToSaved.apply(x, None),
    "Python's or numpy's generator": lambda x: DrawsInBackward.apply(x, None),
    "keeps a ReLU": lambda x: TakesNotes.apply(x, nn.ReLU()),
    "forward later changes": changes_what_is_kept,
    "writes to its arguments": writes_to_a_wider_out,
    "reads a tensor's values": lambda x: -x if torch.rand([]) < 0.1 else x,
    "branch on them": rescales_a_draw,
}


@pytest.mark.parametrize("cause", REFUSALS)
@on_ranks(1)
def test_what_a_graph_would_not_repeat_is_refused(cause):
    with pytest.raises(parcomp.TraceError, match=cause):
        parcomp.compile(Applies(REFUSALS[cause]), example=(torch.ones(2, 3),))


def never_drops(x):
    x = x * 3 if torch.rand([]) < 0.0 else x.sin()
    return x.cos() if torch.rand(1) < 1 else x


def writes_to_out(x):
    table = torch.zeros_like(x)
    first = table[0]
    torch.sigmoid(x.detach()[:, 1:], out=table[:, 1:])
    return x * table + first


def picks_columns(x):
    return x[:, [-2]] * x[:, [0, 1]] + x[:, [-1, 0]] + x[:, [0, 2]].sin()


@pytest.mark.parametrize("function", [never_drops, writes_to_out, picks_columns])
@on_ranks(1)
def test_function_matches(function):
    trial, x = Trial(Applies(function)), torch.randn(4, 3)
    trial.check(lambda model, rank: backward_through(model(x)))
    if function is picks_columns:
        assert trial.model.generated_code.count("aten.index.Tensor") == 2


@on_ranks(1)
def test_latent_attention_is_fused():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "parcomp runs this model's own")
        trial = Trial(sweep.build("minicpm3"), example=sweep.padded(0))
    assert (
        trial.model.config.v_head_dim
        < trial.model.config.qk_nope_head_dim + trial.model.config.qk_rope_head_dim
    )
    trial.check(sweep.step_on(sweep.padded))
