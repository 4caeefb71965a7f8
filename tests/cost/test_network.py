import pytest

from parcomp import Cluster, Plan
from parcomp.cost import network
from parcomp.cost.flow import run
from parcomp.cost.job import Job
from parcomp.cost.network import Load, Stage
from parcomp.plan import cluster_of

GB = 10**9


def job(nodes, shard, tp=1, collectives="flat", cluster="p4d"):
    cluster = cluster_of(cluster)
    return Job(Plan(shard=shard, tp=tp, collectives=collectives), cluster, nodes * cluster.gpus_per_node, {})


def gather_s(on, size=2 * GB):
    return network.collective("all_gather", "shard", size, on, size // 2 // on.plan.shard // 32 * 32).seconds


@pytest.mark.parametrize(
    ("on", "tp", "shard", "replicas"),
    [
        (job(1, 2, tp=2), (2, 1), (2, 1), (2, 1)),
        (job(4, 8), (1, 1), (8, 1), (4, 4)),
        (job(4, 2), (1, 1), (2, 1), (16, 4)),
        (job(8, 8, tp=2), (2, 1), (8, 2), (4, 4)),
        (job(4, 4, tp=8), (8, 1), (4, 4), (1, 1)),
        (job(3, 3), (1, 1), (3, 2), (8, 3)),  # Ranks 6, 7 and 8 are one group.
    ],
)
def test_groups_lie_on_nodes_as_ranks_do(on, tp, shard, replicas):
    assert [network.group(name, on) for name in ("tp", "shard", "replicas")] == [tp, shard, replicas]


def test_large_ring_on_p4d_levels_off_as_measured():
    assert 100 * 15 / 16 / gather_s(job(2, 16), 100 * GB) == pytest.approx(43.8, rel=0.01)


def test_groups_on_one_node_share_its_nics():
    alone, beside_another = gather_s(job(16, 128), 100 * GB), gather_s(job(16, 64, tp=2), 100 * GB)
    assert beside_another == pytest.approx(2 * alone, rel=0.02)


def test_hierarchical_spares_a_wide_groups_latency_and_a_narrow_groups_bytes():
    assert gather_s(job(128, 1024, collectives="hierarchical")) < 0.8 * gather_s(job(128, 1024))
    assert gather_s(job(2, 16, collectives="hierarchical")) < 0.65 * gather_s(job(2, 16))


@pytest.mark.parametrize(("nodes", "shard", "tp"), [(4, 8, 1), (4, 4, 8)])
def test_hierarchical_with_one_level_is_flat(nodes, shard, tp):
    assert gather_s(job(nodes, shard, tp, "hierarchical")) == gather_s(job(nodes, shard, tp))


@pytest.mark.parametrize("operation", ["all_gather", "all_reduce"])
@pytest.mark.parametrize("cluster", ["p4d", "p5"])
def test_time_grows_with_bytes_and_no_link_is_more_than_busy(operation, cluster):
    on = job(8, 64, cluster=cluster)
    stages = [network.collective(operation, "shard", 4**power, on) for power in range(4, 18)]
    assert [x.seconds for x in stages] == sorted({x.seconds for x in stages})
    assert all(0 <= share <= 1 for x in stages for share in x.load)


def test_small_all_reduce_over_many_nodes_takes_a_tree():
    few, many = (network.collective("all_reduce", "replicas", 1024, job(n, 8)).seconds for n in (16, 256))
    assert many < 3 * few


def test_ranks_share_host_links_and_the_hosts_memory():
    def rate(world=8, **fields):
        cluster = Cluster(**{"host_link_gb_per_s": 20, "host_memory_gb_per_s": 800} | fields)
        return network.host_bytes_per_second(Job(Plan(shard=1), cluster, world, {})) / GB

    assert [rate(), rate(world=1), rate(gpus_per_host_link=1), rate(host_memory_gb_per_s=40)] == [
        10,
        20,
        20,
        5,
    ]


def together(*stages):
    return run(stages, [[] for _ in stages], [0.0] * len(stages)).stops


def test_stages_share_only_what_both_use():
    long, short = Stage(3, Load(network=1)), Stage(1, Load(network=1))
    assert together(long, short, Stage(1, Load(nvlink=1))) == [4, 2, 1]
    assert together(Stage(1, Load(network=0.4)), Stage(1, Load(network=0.6))) == [1, 1]


def test_a_collective_slows_computation_and_not_the_other_way():
    assert together(Stage(2, Load(processors=1)), Stage(1.25, Load(0.25, nvlink=1))) == [2.25, 1.25]


@pytest.mark.parametrize(("cluster", "shared"), [("p4d", True), ("dgx-a100", False)])
def test_offload_and_network_meet_where_they_share_a_link(cluster, shared):
    on = job(2, 16, cluster=cluster)
    gather, copy = network.collective("all_gather", "shard", GB, on), network.host_copy("offload", GB, on)
    assert (together(gather, copy)[0] > 1.5 * gather.seconds) == shared


def test_stage_waits_for_what_it_follows_and_for_the_host():
    stages = [Stage(seconds, Load()) for seconds in (1, 2, 1, 0)]
    times = run(stages, [[2], [2], [3], []], [0, 0.5, 0, 7])
    assert (times.starts, times.stops, times.last_awaited) == (
        [0, 0.5, 2.5, 7],
        [1, 2.5, 3.5, 7],
        [-1, -1, 1, 2],
    )
