import pytest
import torch

from parcomp.cost.detect import describe, detect
from parcomp.plan import cluster_of

GIB = 2**30


@pytest.mark.parametrize(
    ("name", "major", "gib", "gpu", "gbps"),
    [
        ("NVIDIA A100-SXM4-40GB", 8, 39.5, "A100-40GB", 400),
        ("NVIDIA A100 80GB PCIe", 8, 79.2, "A100-80GB", 400),
        ("NVIDIA H100 80GB HBM3", 9, 79.2, "H100-80GB", 3200),
        ("NVIDIA H200 MIG 3g.71gb", 9, 69.7, "H200-141GB", 3200),
        ("NVIDIA B200", 10, 178.3, "H200-141GB", 3200),
        ("Tesla T4", 7, 14.6, "A100-40GB", 400),
    ],
)
def test_any_card_gets_the_nearest_rates_and_its_own_memory(name, major, gib, gpu, gbps):
    cluster = describe(name, major, int(gib * GIB), 4, 400 * GIB)
    assert (cluster.gpu, cluster.network_gbps, cluster.gpus_per_node) == (gpu, gbps, 4)
    assert gib - 1.75 <= cluster.memory_budget / GIB <= gib - 1.5
    assert cluster.host_memory_budget == 90 * GIB


def test_cpu_ranks_are_priced_as_p4d():
    cluster = detect(torch.device("cpu"), 2)
    assert (cluster.gpus_per_node, cluster.constants) == (2, cluster_of("p4d").constants)


@pytest.mark.gpu
def test_budget_is_a_little_under_the_cards_memory():
    total = torch.cuda.get_device_properties(0).total_memory
    assert total - 2 * GIB < detect(torch.device("cuda", 0), 1).memory_budget < total
