"""A forward that no graph can stand for is refused, by name, and the model is left as it was."""

import inspect
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parcomp
from tests.models import tiny
from tests.oracle import weights
from tests.ranks import on_ranks
from tests.training.plain_models import Mlp, build, draw


class BranchesOnData(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class ShapedByData(nn.Module):
    def forward(self, x):
        return x + x[x > 0].mean()


class ReverseInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class MarksDirty(nn.Module):
    def forward(self, x):
        return ReverseInPlace.apply(x)


class HooksATensor(nn.Module):
    def forward(self, x):
        x.register_hook(torch.neg)
        return x


class HooksItsBackward(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))


class DrawsInPython(nn.Module):
    def forward(self, x):
        return x * random.random()


class CountsItsCalls(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Seeds(nn.Module):
    def forward(self, x):
        torch.manual_seed(0)
        return x + torch.randn_like(x)


class FreezesAWeight(nn.PReLU):
    def forward(self, x):
        self.weight.requires_grad_(False)
        return super().forward(x)


class FreezesByAssignment(nn.PReLU):
    def forward(self, x):
        self.weight.requires_grad = False
        return super().forward(x)


class SparseTable(nn.Embedding):
    def __init__(self):
        super().__init__(3, 1, sparse=True)

    def forward(self, x):
        return x + super().forward((x[:, 0] > 0).long())


class CheckpointsReentrantly(nn.Module):
    def forward(self, x):
        return checkpoint(torch.tanh, x, use_reentrant=True)


class KeepsAGraphInABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        x, self.last = x + self.last, x.mean()
        return x


class Tally:
    count = 0


class CountsInAnObject(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x):
        self.tally.count += 1
        return x * self.tally.count


# These stop the trace at the first line of their forward. The others can only be seen from outside it.
AT_A_LINE = [BranchesOnData, ShapedByData, MarksDirty, HooksATensor, FreezesAWeight, FreezesByAssignment]
AT_A_LINE += [SparseTable, CheckpointsReentrantly]
FAULTS = [*AT_A_LINE, HooksItsBackward, DrawsInPython, CountsItsCalls, CountsInAnObject, Seeds]
FAULTS += [KeepsAGraphInABuffer]


def faulty(fault):
    model = build(Mlp)
    model.layers[1] = nn.Sequential(model.layers[1], fault())
    return model


def check_names(error, fault, path):
    message = str(error)
    assert path in message, message
    if fault in AT_A_LINE:
        line = inspect.getsourcelines(fault.forward)[1] + 1
        assert re.search(rf"{Path(__file__).name}\W+(line )?{line}\b", message), message


def identity(model):
    """What a refused compile must not change: classes, attributes, and the tensor objects."""
    tensors = [(id(tensor), type(tensor)) for tensor in (*model.parameters(), *model.buffers())]
    return tensors, [(type(module), module.training, sorted(vars(module))) for module in model.modules()]


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(1)
def test_compile_with_an_example_refuses_and_leaves_the_model(fault):
    model = faulty(fault)
    before, values = identity(model), weights(model)
    with pytest.raises(parcomp.TraceError) as caught:
        parcomp.compile(model, example=draw(Mlp, 0))
    check_names(caught.value, fault, "layers.1.1")
    assert identity(model) == before
    assert all(torch.equal(p, values[name]) for name, p in model.named_parameters())
    model(*draw(Mlp, 0)).sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@on_ranks(1)
def test_hook_on_a_parameter_is_refused():
    model = build(Mlp)
    model.head.weight.register_hook(torch.neg)
    with pytest.raises(parcomp.TraceError, match=r"head\.weight"):
        parcomp.compile(model, example=draw(Mlp, 0))


@pytest.mark.parametrize("fault", [BranchesOnData, MarksDirty, CountsItsCalls])
@on_ranks(2)
def test_without_an_example_the_first_call_refuses(fault):
    model = parcomp.compile(faulty(fault), parcomp.Plan(shard=2))
    with pytest.raises(parcomp.TraceError) as caught:
        model(*draw(Mlp, 0))
    check_names(caught.value, fault, "layers.1.1")


@on_ranks(2)
def test_transformers_model_is_refused_by_compile_and_keeps_its_config():
    model = tiny()
    model.model.layers[1].mlp.act_fn = BranchesOnData()
    before, config, attention = identity(model), model.config.to_dict(), model.config._attn_implementation
    with pytest.raises(parcomp.TraceError) as caught:
        parcomp.compile(model, parcomp.Plan(shard=2))
    check_names(caught.value, BranchesOnData, "model.layers.1.mlp.act_fn")
    assert identity(model) == before
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, attention)


@on_ranks(1)
def test_changing_a_container_argument_is_refused():
    class Notes(nn.Linear):
        def forward(self, batch):
            batch["y"] = super().forward(batch["x"])
            return batch["y"]

    with pytest.raises(parcomp.TraceError, match="list or dict"):
        parcomp.compile(Notes(2, 2), example=({"x": torch.ones(3, 2)},))
