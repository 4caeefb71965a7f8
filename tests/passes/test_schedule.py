"""Whatever order a call uses its layers in, it issues the same collectives and gets the right gradients."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parcomp
from parcomp.passes.schedule import itinerary
from tests.lowering import lower
from tests.oracle import compare_gradients, gradients

LAYERS = 5


class Routed(nn.Module):
    def __init__(self, route, frozen):
        super().__init__()
        self.route = route
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(LAYERS))
        for index in frozen:
            self.layers[index].requires_grad_(False)

    def forward(self, x):
        x = x * self.scale
        for index in self.route:
            x = x + self.layers[index](x).tanh()
        return x.square().sum() * self.scale


indices = st.integers(0, LAYERS - 1)
plans = st.fixed_dictionaries(
    {
        "recompute": st.sampled_from(["none", "full"]),
        "prefetch": st.integers(1, 3),
        "keep_gathered": st.integers(0, LAYERS),
        "gradient_buffers": st.integers(1, 3),
    }
)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(indices, max_size=7), st.sets(indices, max_size=3), plans)
def test_any_route_through_the_layers_keeps_the_order_of_collectives(route, frozen, plan):
    torch.manual_seed(0)
    model, x = Routed(route, frozen), torch.randn(3, 4)
    schedule = lower(model, x, informed=False, **plan)
    order = itinerary(schedule.program.storage, parcomp.Plan(**plan))
    fixed = [entry for entry in order if entry[0].value != "compute"]
    assert schedule.collectives() == fixed

    unmodified = copy.deepcopy(model)
    parcomp.compile(model, parcomp.Plan(precision="fp32", **plan))(x).backward()
    unmodified(x).backward()
    compare_gradients(gradients(model), gradients(unmodified))
