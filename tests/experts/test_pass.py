"""Mixtures are found by their structure alone, and what is only like one is left as it is, or refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp import Plan, PlanError
from tests.lowering import lower, source
from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks

WIDTH, EXPERTS, CHOSEN = 16, 4, 2


class Mixture(nn.Module):
    """With `early`, it is written as transformers 5.17 has it. `fault` makes it another function."""

    def __init__(self, early, fault):
        super().__init__()
        self.early, self.fault = early, fault
        self.scores = nn.Linear(WIDTH, EXPERTS + (fault == "an option of no expert"))
        self.wide = nn.Parameter(torch.randn(EXPERTS, WIDTH, 48) / 4)
        self.narrow = nn.Parameter(torch.randn(EXPERTS, WIDTH, 24) / 4)

    def forward(self, given):
        given, fault = given.to(self.wide.dtype), self.fault
        x = given.flatten(0, 1)
        weights, choices = self.scores(x).softmax(-1).topk(CHOSEN)
        keys, order = choices.reshape(-1).sort(descending=fault == "descending")
        ends = keys.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)

        def masked(rows):
            return rows.masked_fill((keys >= EXPERTS).unsqueeze(-1), 0.0) if self.early else rows

        rows = masked(x[order // (CHOSEN + (fault == "other tokens"))])
        gate, up = masked(torch._grouped_mm(rows, self.wide, ends)).chunk(2, -1)
        gated = F.gelu(up) * gate if fault == "halves swapped" else F.gelu(gate) * up
        rows = masked(torch._grouped_mm(gated, self.narrow.transpose(1, 2), ends))
        if self.early:
            places = torch.empty_like(order)
            places[order] = torch.arange(order.shape[0])
            rows = rows * weights.reshape(-1)[places if fault == "other weights" else order].unsqueeze(-1)
            slots = rows[places].view(-1, CHOSEN, WIDTH)
        else:
            slots = torch.empty_like(rows).index_copy(0, order, rows).view(-1, CHOSEN, WIDTH)
            slots = slots * weights.unsqueeze(-1)
        return given + slots.sum(1).view_as(given) + (self.wide.mean() if fault == "read again" else 0)


def mixtures(early=False, fault=None, layers=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Mixture(early, fault) for _ in range(layers)))


def rows(seed, length=5):
    return torch.randn(3, length + seed, WIDTH, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("early", "cp"), [(False, 1), (True, 1), (True, 2)])
@on_ranks(2)
def test_a_plain_modules_experts_are_dealt_out(early, cp):
    def step(model, rank):
        backward_through(model(rows(rank)))
        return ()

    model = mixtures(early)
    for layer in model:  # Rounding cannot change so clear a choice, which leaves two experts without a token.
        layer.scores.bias.data += torch.tensor([9.0, 0, 0, 9])
    trial = Trial(model, example=(rows(0),), ep=2, cp=cp, precision="bf16")
    trial.check_in_bf16(step)
    assert model.generated_code.count("cp.gather_tokens(") <= 1  # the output
    assert "ep.dispatch(" in model.generated_code and "grouped_mm" not in model.generated_code


@pytest.mark.parametrize(
    ("early", "fault"),
    [
        *((False, x) for x in ("descending", "other tokens", "halves swapped", "read again")),
        *((True, x) for x in ("other weights", "an option of no expert")),
    ],
)
def test_a_near_miss_is_refused(early, fault):
    with pytest.raises(PlanError, match="ep=2 finds no experts in this model"):
        lower(mixtures(early, fault, layers=1), rows(0), ep=2, precision="bf16")


def test_a_near_miss_runs_as_it_is_written_without_ep():
    assert "grouped_mm" in source(lower(mixtures(fault="descending", layers=1), rows(0), precision="bf16"))


def test_an_ep_that_does_not_divide_the_experts_names_those_that_do():
    with pytest.raises(
        PlanError, match=r"ep=3 does not divide the 4 experts in 0\.wide\. Use one of 1, 2, 4"
    ):
        plan = Plan(ep=3, precision="bf16", cluster=parcomp.Cluster(gpus_per_node=3))
        parcomp.explain(mixtures(layers=1), plan, example=(rows(0),))


@on_ranks(2)
def test_a_plain_module_needs_an_example():
    with pytest.raises(PlanError, match="ep=2 finds experts by how a call uses them"):
        parcomp.compile(mixtures(), Plan(ep=2))
