import dataclasses
import pickle
import re
from pathlib import Path

import numpy
import pytest

from parcomp import Cluster, Plan, PlanError
from parcomp.plan import cluster_of, size_in_bytes
from parcomp.plan.hardware import PRESETS, Constants

SUFFIXES = ["toml", "yaml", "json"]
OTHER = Cluster(gpu='L40S "é"', gpus_per_node=4, memory_gib=43.5, gemm_tflops=130, hbm_gb_per_s=700)


def test_default_is_p4d_and_presets_take_any_case():
    assert cluster_of(None) == cluster_of("P4D") == Cluster(gpu="a100-40gb", network_gbps=400.0)
    assert cluster_of(None).memory_budget == 38 * 2**30
    assert [cluster_of(name).gpu[:4] for name in PRESETS] == ["A100", "A100", "H100", "H200", "A100", "H100"]


def test_host_memory_is_shared_by_a_nodes_ranks():
    eight, two = (Cluster(host_memory_gib=1000, gpus_per_node=n).host_memory_budget for n in (8, 2))
    assert two == 4 * eight == 450 * 2**30


@pytest.mark.parametrize("name", [f.name for f in dataclasses.fields(Constants) if "eager" not in f.name])
def test_every_constant_can_be_overridden(name):
    value = False if name == "network_shares_host_link" else 7
    usual = Cluster().constants
    # A measured rate holds under kernels="torch" too.
    follows = {f"eager_{name}": value} if name in ("gemm_tflops", "attention_tflops") else {}
    assert (
        Cluster(**{name: value}).constants == dataclasses.replace(usual, **{name: value}, **follows) != usual
    )


def test_constants_follow_a_replaced_gpu():
    assert (
        dataclasses.replace(cluster_of("p4d"), gpu="H100-80GB", network_gbps=3200).constants
        == cluster_of("p5").constants
    )


def test_another_gpu_is_scaled_from_the_nearest_known():
    known = cluster_of("p4d").constants
    assert OTHER.constants.attention_tflops == pytest.approx(known.attention_tflops * 130 / known.gemm_tflops)
    assert OTHER.constants.hbm_gb_per_s == 700


def test_ranks_see_one_text_however_numbers_were_given():
    cluster = Cluster(gpus_per_node=numpy.int64(4), network_gbps=numpy.float32(100))
    assert repr(cluster) == "Cluster(gpu='A100-80GB', gpus_per_node=4, network_gbps=100)"
    assert pickle.loads(pickle.dumps(Plan(cluster=cluster))) == Plan(cluster=cluster)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"gpu": "H100"}, "the nearest is 'H100-80GB'"),
        ({"gpu": "B200", "memory_gib": 170}, "giving gemm_tflops, hbm_gb_per_s"),
        ({"gpu": None}, "a name such as"),
        ({"gpus_per_node": 0}, "a whole number from 1 up"),
        ({"gpus_per_node": 2.5}, "a whole number"),
        ({"gpus_per_node": True}, "a whole number"),
        ({"network_gbps": "400"}, "no quotes"),
        ({"network_gbps": 0}, "above 0"),
        ({"gemm_tflops": float("nan")}, "above 0"),
        ({"gemm_tflops": 10**400}, "above 0"),
        ({"kernel_us": -1}, "from 0 up"),
        ({"network_shares_host_link": 1}, "True or False"),
        ({"network_gbs": 400}, "the nearest is 'network_gbps'"),
    ],
)
def test_bad_value_is_refused(fields, cause):
    with pytest.raises(PlanError, match=re.escape(cause)):
        Cluster(**fields)


def test_unknown_preset_is_refused_with_the_nearest():
    with pytest.raises(PlanError, match=r"the nearest is 'dgx-h100'.*or a file"):
        cluster_of("dgx_h100")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("cluster", [OTHER, cluster_of("dgx-h100"), Cluster(kernel_us=1e-05)])
def test_saved_cluster_loads_as_it_was(tmp_path, suffix, cluster):
    cluster.save(tmp_path / f"ours.{suffix}")
    assert cluster_of(str(tmp_path / f"ours.{suffix}")) == cluster
    assert [path.name for path in tmp_path.iterdir()] == [f"ours.{suffix}"]


def test_file_of_version_one_with_every_key_loads():
    cluster = cluster_of(Path(__file__).with_name("cluster_version_1.toml"))
    assert (cluster.gpu, cluster.network_gbps, cluster.constants.gemm_tflops) == ("H100-80GB", 1600, 650.5)


def test_file_may_start_from_a_preset(tmp_path):
    (tmp_path / "c.yaml").write_text("preset: DGX-A100\nnetwork_gbps: 1.2e3")
    assert cluster_of(tmp_path / "c.yaml") == dataclasses.replace(cluster_of("dgx-a100"), network_gbps=1200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "use Cluster()"),
        ("version = 1", "names no GPU"),
        ("version = 2\nnew_key = 1", "Upgrade parcomp"),
        ("version = 1.5", "Use version=1"),
        ('preset = "p5"\nnetwork_gbps = "1,600"', "no quotes, comma or unit"),
        ('preset = "p5"\nmemory_gib = "80 GB"', "no quotes, comma or unit"),
        ('gpu = "H100-80GB"\nGPU = "A100-80GB"', "'gpu' is given twice"),
        ('presets = "p5"', "the nearest is 'preset'"),
        ('preset = "p6"', "not a preset"),
        ('preset = "p5"\npreset = "p4d"', "given twice"),
    ],
)
def test_bad_file_is_refused_by_name_and_cause(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(PlanError, match=rf"c\.toml: .*{re.escape(cause)}"):
        cluster_of(tmp_path / "c.toml")


def test_a_cluster_is_read_as_people_type_it(tmp_path):
    lines = 'Version: "1"', "Preset: P5", "gpus-per-node: 4.0", 'gemm_tflops: "650.5"', "kernel_us: 4.000"
    (tmp_path / "c.yaml").write_text("\n".join([*lines, "network_shares_host_link: yes"]))
    clean = {"gpus_per_node": 4, "gemm_tflops": 650.5, "kernel_us": 4, "network_shares_host_link": True}
    assert repr(cluster_of(tmp_path / "c.yaml")) == repr(dataclasses.replace(cluster_of("p5"), **clean))


def test_plan_file_may_hold_its_cluster(tmp_path):
    (tmp_path / "p.toml").write_text('nodes = 2\n[cluster]\npreset = "p5"\ngpus_per_node = 4')
    assert Plan.load(tmp_path / "p.toml").cluster == dataclasses.replace(cluster_of("p5"), gpus_per_node=4)


def test_cluster_path_is_relative_to_the_plan_file_and_moves_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    OTHER.save("run/ours.json")
    Plan(cluster="run/ours.json").save("run/plan.toml")
    Path("run").rename("moved")
    plan = Plan.load("moved/plan.toml")
    monkeypatch.chdir("moved")
    assert cluster_of(plan.cluster) == OTHER


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "plan",
    [
        Plan(),
        Plan(shard=8, recompute="none", memory="38GiB", keep_logits=True, cluster="p5"),
        Plan(split={"*.z": "none", "a.0": "row", "1e3": "row", '"\\\n\x7f\xa0😀': "column"}, cluster=OTHER),
    ],
)
def test_saved_plan_loads_as_it_was(tmp_path, suffix, plan):
    plan.save(tmp_path / f"plan.{suffix}")
    assert Plan.load(tmp_path / f"plan.{suffix}") == plan == Plan(**plan.to_dict())


def test_failed_write_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "folder.toml").mkdir()
    for name, cause in [
        ("folder.toml", "cannot be written"),
        ("no/p.toml", "cannot be"),
        ("p.ini", "a plan"),
    ]:
        with pytest.raises(PlanError, match=f"{name}: {cause}"):
            Plan().save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.toml"]


@pytest.mark.parametrize(
    ("size", "count"), [(7, 7), ("38GiB", 38 * 2**30), ("1.1 gb", 1_100_000_000), ("512B", 512)]
)
def test_sizes(size, count):
    assert size_in_bytes(size) == count


@pytest.mark.parametrize("size", ["38", "0.1B", "-1GB", "38Gi"])
def test_bad_size_is_refused(size):
    with pytest.raises(PlanError, match="not a size"):
        size_in_bytes(size)
