"""A plan for a cluster is scaled to one machine openly, or refused with what would work."""

from dataclasses import make_dataclass
from unittest import mock

import pytest

from parcomp import Plan, PlanError
from parcomp.verify import scale
from parcomp.verify.scale import fit_layers, fit_split, fit_world


@pytest.fixture
def any_degree():
    with mock.patch.object(scale, "resolve"):
        yield


@pytest.mark.parametrize(
    ("plan", "asked", "shard", "ranks", "said"),
    [
        ({}, None, 2, 2, "shard is auto: checking shard=2."),
        ({}, 1, 1, 1, "shard is auto: checking shard=1."),
        ({}, 3, 3, 3, "shard is auto: checking shard=3."),
        ({"tp": 2}, 8, 2, 8, "shard is auto: checking shard=2."),
        ({"shard": 2, "tp": 4}, None, 2, 8, ""),
        ({"shard": 64}, None, 8, 8, "shard=64 needs 64 ranks: checking shard=8 instead."),
        ({"shard": 64, "tp": 8}, None, 2, 16, "shard=64 x tp=8 needs 512 ranks: checking shard=2 instead."),
        ({"shard": 16}, 32, 16, 32, ""),
        ({"cp": 4}, None, 2, 4, "shard is auto: checking shard=2."),
        ({"shard": 2, "cp": 3}, None, 2, 6, ""),
        ({"shard": 24, "cp": 3}, None, 3, 3, "shard=24 needs 24 ranks: checking shard=3 instead."),
    ],
)
def test_the_world_follows_from_the_degrees(any_degree, plan, asked, shard, ranks, said):
    notes = []
    assert fit_world(Plan(**plan), asked, notes.append) == (Plan(**plan | {"shard": shard}), ranks)
    assert "".join(notes) == said


@pytest.mark.parametrize(
    ("plan", "asked", "remedy"),
    [
        ({"shard": 64}, 4, "--shard 4"),
        ({"tp": 2}, 3, "--ranks 4"),
        ({"cp": 4}, 6, "--ranks 4"),
        ({"cp": 8, "tp": 4}, None, "--ranks 32"),
        ({"tp": 16}, None, "--shard 2 --ranks 32"),
    ],
)
def test_a_world_that_cannot_be_is_refused(any_degree, plan, asked, remedy):
    with pytest.raises(PlanError, match=remedy):
        fit_world(Plan(**plan), asked, print)


def test_global_tokens_is_checked_at_full_size_and_then_left_out():
    notes = []
    plan, _ = fit_world(Plan(shard=64, seq_len=16, global_tokens=2048), None, notes.append)
    assert plan.global_tokens is None and "global_tokens=2048 is left out" in notes[0]
    with pytest.raises(PlanError, match="not a multiple of 1024"):
        fit_world(Plan(shard=64, seq_len=16, global_tokens=512), None, print)


@pytest.mark.parametrize(("asked", "kept"), [(0, 0), (1, 1), (40, 2), (79, 3), (80, 4), ("full", "full")])
def test_some_recomputed_layers_stay_some(asked, kept):
    assert fit_layers(Plan(recompute=asked), 80, 4, print).recompute == kept


def test_only_patterns_for_removed_layers_are_left_out():
    plan = make_dataclass("Split", ["split"])({"*.0.mlp": "row", "*.9.mlp": "none", "misspelt": "none"})
    notes = []
    fitted = fit_split(plan, ["layers.0.mlp", "layers.9.mlp"], ["layers.0.mlp"], notes.append)
    assert list(fitted.split) == ["*.0.mlp", "misspelt"] and "'*.9.mlp' is left out" in notes[0]


@pytest.mark.parametrize(
    ("plan", "shard", "ranks", "nodes", "said"),
    [
        ({"shard": 64}, 4, 8, 4, "has replicas: checking 2"),
        ({"shard": 64, "tp": 2}, 4, 8, 2, "replicas are not checked. Add --shard 4 --ranks 16"),
        ({"shard": 1024}, 8, 8, 2, "the ranks play 2 nodes of 4"),
        ({"shard": 128, "tp": 8}, 2, 16, 1, "its collectives are flat"),
    ],
)
def test_a_hierarchical_job_keeps_its_levels_on_one_machine(plan, shard, ranks, nodes, said):
    notes, job = [], Plan(collectives="hierarchical", cluster="p5", nodes=128, memory="70GiB", **plan)
    fitted = Plan(**plan | {"shard": shard}, collectives="hierarchical", nodes=nodes)
    assert fit_world(job, None, notes.append) == (fitted, ranks)
    assert said in " ".join(notes) and "the real job: cluster, nodes, memory" in " ".join(notes)


def test_gathered_layers_and_the_horizon_are_scaled_to_the_layers_that_are_left():
    assert fit_layers(Plan(keep_gathered=10, offload_horizon=6), 80, 2, print) == Plan(keep_gathered=1)
