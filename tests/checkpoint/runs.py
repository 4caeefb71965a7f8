"""A small training run whose data does not depend on the plan, and what to compare of it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parcomp
from tests import models, oracle

ROWS = 12  # of a global batch: 1, 2, 3 and 4 data ranks divide it


class Data:
    """Its position counts global batches, so it is alike on all ranks."""

    def __init__(self):
        self.position = 0

    def next(self, rank, size):
        self.position += 1
        return {name: x.chunk(size)[rank] for name, x in models.tokens(self.position, ROWS, 7).items()}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def start(plan=None, family="llama", seed=0, fused=None, **overrides):
    """The state of a new run. With no plan, the model is plain."""
    model = models.tiny(family, seed, **{"hidden": 32} | overrides)
    if plan is not None:
        parcomp.compile(model, parcomp.Plan(**plan))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0, "lr": 1e-3},
    ]
    optimizer = torch.optim.AdamW(groups, **oracle.ADAMW, fused=fused)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": Data(), "step": 0}


def train(state, steps):
    """The loss of each step, over the global batch."""
    model, losses = state["model"], []
    rank, size = getattr(model, "data_rank", 0), getattr(model, "data_size", 1)
    for _ in range(steps):
        loss = model(**state["data"].next(rank, size)).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1
        total = loss.detach().clone()
        if size > 1:
            dist.all_reduce(total)
            total /= dist.get_world_size()
        losses.append(total.item())
    return losses


def contents(state):
    """All of a run's state, whole and on the host."""
    found = {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in state.items()}
    leaves = oracle.flatten(found, "state")
    return {
        name: oracle.whole(x) if torch.is_tensor(x) else x
        for name, x in leaves.items()
        if not name.endswith(".fused")
    }


def assert_same(got, want):
    assert sorted(got) == sorted(want), set(got) ^ set(want)
    for name, x in want.items():
        if torch.is_tensor(x):
            assert got[name].dtype == x.dtype and torch.equal(got[name], x), name
        else:
            assert got[name] == x, name


def check_moves_to_plain_shards_and_back(folder, plan, **model):
    states = [start(x, seed=seed, **model) for seed, x in enumerate((plan, {"shard": 2}))]
    for step, (saving, loading) in enumerate((states, states[::-1])):
        train(saving, 1)
        parcomp.save(folder / str(step), saving)
        parcomp.load(folder / str(step), loading)
        assert_same(contents(loading), contents(saving))
        assert train(loading, 2) == pytest.approx(train(saving, 2), rel=1e-5)


def small(plan=None, seed=0, width=7, stepped=True):
    """A state that takes no trace to make. Its matrices have 1, 6 and 7 rows."""
    torch.manual_seed(seed)
    layers = nn.Linear(5, width), nn.BatchNorm1d(width), nn.Linear(width, 6), nn.Linear(6, 1)
    model = nn.Sequential(*layers)
    if plan is not None:
        parcomp.compile(model, parcomp.Plan(**plan))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "data": Data(), "step": seed}
    state["data"].position = seed
    if stepped:
        made_up_step(state)
    return state


def made_up_step(state):
    """The last parameter has no gradient, and so no state."""
    for parameter in list(state["model"].parameters())[:-1]:
        parameter.grad = parameter.detach() * 3 + 1
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def holds(path, want):
    """The checkpoint of a `small` state has these contents."""
    state = small(seed=99, stepped=False)
    parcomp.load(path, state)
    assert_same(contents(state), want)


def refuses(path, state, match):
    """Loading raises, and changes nothing."""
    before, generator = contents(state), torch.get_rng_state()
    with pytest.raises(parcomp.CheckpointError, match=match):
        parcomp.load(path, state)
    assert_same(contents(state), before)
    assert torch.equal(torch.get_rng_state(), generator)


def names(folder):
    return sorted(path.name for path in folder.iterdir())
