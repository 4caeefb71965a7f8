"""Corners of eager PyTorch that a graph tends to lose: layouts, grad modes, rebinding and unused outputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForSequenceClassification

import parcomp
from tests.models import tiny_config, tokens
from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks
from tests.training.plain_models import WIDTH, OnVectors, build, call, draw, linears


class Stack(OnVectors):
    def __init__(self):
        super().__init__()
        self.layers = linears(2)


class GroupNormAfterTranspose(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.GroupNorm(2, 6), nn.GroupNorm(3, 6)])

    def forward(self, x):
        first, second, third = self.layers
        return third(second(first(x).transpose(1, 2)).tanh()).transpose(1, 2)

    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, 5, 6),)


@torch.library.custom_op("parcomp_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    """Like a hand-written kernel, it takes its input to be contiguous."""
    return x.as_strided((x.numel(),), (1,)).reshape(x.shape).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.shape))


class OwnOperator(Stack):
    def forward(self, x):
        return self.layers[0](in_memory_order(x.contiguous()))

    @staticmethod
    def inputs(rows):
        return (torch.randn(WIDTH, rows).t(),)


class RebindsBuffers(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("before", torch.randn(WIDTH))

    def forward(self, x):
        old = self.mean
        y = self.layers[0](x * self.before)
        self.mean, self.before = (old + y.detach().mean(0)) / 2, old
        return self.layers[1](y * self.mean), old


class InfersInside(Stack):
    def forward(self, x):
        y = self.layers[0](x)
        with torch.inference_mode():
            target = self.layers[1](y)
        return y * target.clone()


class ReadsBits(Stack):
    def forward(self, x):
        return self.layers[0](x) * (x.view(torch.int32) & 3)


class DetachedSibling(Stack):
    def forward(self, x):
        return self.layers[0](x) * self.layers[1](x).detach()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 8, batch_first=True), nn.GRU(8, 6, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]

    inputs = staticmethod(GroupNormAfterTranspose.inputs)


@pytest.mark.parametrize(
    "kind",
    [
        GroupNormAfterTranspose,
        OwnOperator,
        RebindsBuffers,
        InfersInside,
        ReadsBits,
        DetachedSibling,
        Recurrent,
    ],
)
@on_ranks(2)
def test_module_matches(kind):
    Trial(build(kind), shard=2, recompute="full").check(call(kind), call(kind, 1))


class Siblings(OnVectors):
    def __init__(self):
        super().__init__()
        self.policy, self.value = linears(2)

    def forward(self, x):
        return self.policy(x), self.value(x)


class Root(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, F.relu(y).mul(y > 0).sqrt()


class InfiniteDerivatives(OnVectors):
    """Beside its result, square roots of zero: from inside layers, and through a layer of their own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Root(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        x, first = self.layers[0](x)
        x, second = self.layers[1](x)
        return x, first, second, (x - x).sqrt(), self.layers[2](x * 0)[0].mul(0).sqrt()


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("kind", [Siblings, InfiniteDerivatives])
@on_ranks(2)
def test_outputs_without_a_gradient_contribute_nothing(kind, recompute):
    trial = Trial(build(kind), example=draw(kind, 0), shard=2, recompute=recompute)
    trial.check(lambda model, rank: backward_through(model(*draw(kind, rank))[0]))


class Blends(Stack):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)

    def forward(self, x):
        y, table = self.layers[0](self.cell(x)), torch.zeros_like(x)
        table[torch.arange(2)] = y[:2]
        return self.layers[1](torch.lerp(x, y, 0.5) + table.index_add(0, torch.arange(2), y[:2]))


@on_ranks(1)
def test_fp32_inputs_meet_bf16_weights():
    inputs = draw(Blends, 0)
    got = parcomp.compile(build(Blends), parcomp.Plan(precision="bf16"))(*inputs)
    torch.testing.assert_close(got.float(), build(Blends)(*inputs), rtol=0, atol=2**-5)


@on_ranks(1)
def test_a_written_input_is_changed_or_refused():
    class Doubles(nn.Linear):
        def forward(self, x, y):
            return super().forward(x.contiguous().mul_(2) + y)

    model, x = parcomp.compile(Doubles(3, 3)), torch.ones(3, 3)
    model(x, torch.ones(3, 3))
    assert x.eq(2).all()
    for arguments in ((x.t(), torch.ones(3, 3)), (x, x)):
        with pytest.raises(parcomp.ParcompError, match="in place to x"):
            model(*arguments)


@on_ranks(1)
def test_a_call_needs_no_tensor():
    class Table(nn.Linear):
        def forward(self, scale):
            return self.weight.tanh() * scale + self.bias

    Trial(Table(3, 3)).check(lambda model, rank: backward_through(model(2.0)))


@on_ranks(2)
def test_classifier_that_guesses_its_loss_matches():
    def step(model, rank):
        loss = model(input_ids=tokens(rank)["input_ids"], labels=torch.tensor([0, 2, 1])).loss
        loss.backward()
        return loss

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=3, pad_token_id=0))
    Trial(model, shard=2).check(step)
