"""How many ranks a node is taken to have, and which shard groups tile the nodes."""

import pytest

from parcomp import Cluster, Plan, PlanError
from parcomp.runtime.nodes import node_size, tiling
from parcomp.runtime.storage import SMALLEST_PIECE, padded_size, pipeline_stages


@pytest.mark.parametrize(
    ("launched", "plan", "expected"),
    [
        (None, Plan(), None),
        ("0", Plan(nodes=3), None),
        (None, Plan(nodes=4), 4),
        (None, Plan(cluster="p5"), 8),
        ("8", Plan(), 8),
        ("4", Plan(cluster="p5"), 4),
        ("16", Plan(cluster=Cluster(gpus_per_node=2)), 2),
    ],
)
def test_the_launcher_decides_unless_the_plan_divides_its_machines(monkeypatch, launched, plan, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", launched or "")
    assert node_size(plan, 16) == expected


@pytest.mark.parametrize(
    ("world", "shard", "tp", "expected"),
    [(64, 32, 1, (4, 8)), (64, 16, 2, (4, 4)), (64, 8, 8, (8, 1)), (64, 2, 2, (1, 2)), (6, 3, 2, (1, 3))],
)
def test_tilings_of_nodes_of_eight(world, shard, tp, expected):
    assert tiling(world, shard, tp, 8) == expected


def test_a_group_that_does_not_tile_is_refused_with_those_that_do():
    with pytest.raises(
        PlanError, match=r"shard=12 does not tile nodes of 8 .* shard=1 or 2 or 4 or 8 or 24\."
    ):
        tiling(24, 12, 1, 8)
    with pytest.raises(PlanError, match="needs the number of ranks in a node"):
        tiling(24, 12, 1, None)


@pytest.mark.parametrize("shard", [4, 6, 24])
def test_every_large_buffer_has_four_stages(shard):
    for extra in range(-shard, 100 * shard, 7):
        size = shard * 4 * SMALLEST_PIECE + extra
        assert 0 <= padded_size(size, shard) - size < 32 * shard
        assert pipeline_stages(padded_size(size, shard) // shard) == 4
