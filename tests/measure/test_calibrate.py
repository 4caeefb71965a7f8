"""`parcomp calibrate` finds the constants that explain its measurements, and says which it measured."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parcomp import Cluster
from parcomp.measure import calibration, compute, links
from parcomp.measure.calibration import fit_host_link, starting_point
from parcomp.measure.clock import Clock
from parcomp.measure.fit import fit, value_of
from parcomp.measure.wire import fake_world
from parcomp.plan.cluster import cluster_of
from parcomp.runtime.mesh import World, join_world
from tests.public_keys import pinned
from tests.ranks import ROOT, clean_environment

CPU = torch.device("cpu")
WIRES = ["nvlink_gb_per_s", "nvlink_latency_us", "network_gbps", "network_latency_us"]


def stopped_clock(ranks=1, on_gpu=False):
    """It runs nothing. With `on_gpu`, the probes have a GPU's sizes, and tensors without memory."""
    device = torch.device("meta") if on_gpu else CPU
    never = dict.fromkeys(("sustained", "queued", "on_host"), lambda *_: 1e-9)
    return SimpleNamespace(world=World(0, ranks, device, None), device=device, on_gpu=on_gpu, **never)


def as_on(cluster, samples):
    return [replace(sample, seconds=sample.predicted(cluster)) for sample in samples]


def rings(ranks):
    with fake_world(ranks):
        return links.rings(stopped_clock(ranks, on_gpu=True), dist.group.WORLD, "")


@pytest.mark.parametrize(
    ("probe", "truth"),
    [
        (compute.streaming, {"hbm_gb_per_s": 4400, "kernel_us": 2.5}),
        (lambda clock: compute.products(clock, torch.bfloat16), {"gemm_tflops": 701}),
        (lambda clock: compute.products(clock, torch.float32), {"fp32_tflops": 47}),
        (compute.fp8_products, {"fp8_tflops": 1100}),
        (compute.attention, {"attention_tflops": 515}),
        (lambda _: rings(8), {"nvlink_gb_per_s": 365, "nvlink_latency_us": 3.5}),
        (lambda _: rings(16), {"network_gbps": 1500, "network_latency_us": 17}),
        (lambda _: rings(32), {"network_gbps": 25, "network_latency_us": 120}),
    ],
)
def test_a_machines_constants_are_found_from_its_times(probe, truth):
    start = cluster_of("p4d")
    found = fit(start, list(truth), as_on(replace(start, **truth), probe(stopped_clock(on_gpu=True))))
    assert {name: value_of(found, name) for name in truth} == pytest.approx(truth, rel=0.01)


@pytest.mark.parametrize(("rate", "sharing"), [(55, 1), (24, 2), (50, 4)])
def test_all_ranks_at_once_show_how_many_share_a_host_link(rate, sharing):
    found = starting_point(CPU, 8, None)
    found.cluster = replace(found.cluster, host_memory_gb_per_s=30)  # as with few cores
    truth = replace(
        found.cluster, host_link_gb_per_s=rate, gpus_per_host_link=sharing, host_memory_gb_per_s=900
    )
    alone, at_once = (as_on(truth, links.host_copies(stopped_clock(8), 8, x)) for x in (False, True))
    fit_host_link(found, alone, at_once, 8)
    assert found.cluster.gpus_per_host_link == sharing
    for sample in (*alone, *at_once):
        assert sample.predicted(found.cluster) == pytest.approx(sample.seconds, rel=0.01)


@pytest.mark.parametrize(
    ("name", "gpu", "source"), [("H200", "H200-141GB", "detected"), ("B200", "H200-141GB", "assumed")]
)
def test_the_card_is_the_one_at_hand_and_the_node_is_the_given_one(monkeypatch, name, gpu, source):
    card = SimpleNamespace(name=f"NVIDIA {name}", major=9, minor=0, total_memory=140 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    found = starting_point(torch.device("cuda", 0), 1, cluster_of("p4d"))
    cluster, sources = found.cluster, found.sources
    assert (cluster.gpu, sources["gpu"], cluster.memory_gib, cluster.peak_tflops) == (gpu, source, 138.5, 989)
    assert cluster.fp8_tflops > 0
    assert (cluster.gpus_per_node, cluster.network_gbps, cluster.host_memory_gib) == (8, 400, 1152)
    assert sources["host_memory_gib"] == sources["gpus_per_host_link"] == "given"


def test_the_file_holds_what_the_report_says_and_the_rest_of_the_preset(run, tmp_path):
    done = run(f"calibrate -o {tmp_path}/here.yaml --cluster p5 --device cpu --json")
    assert done.exit_code == 0, done.stderr
    report, cluster, preset = json.loads(done.stdout), Cluster.load(tmp_path / "here.yaml"), cluster_of("p5")
    pinned("calibrate", report)
    assert cluster.to_dict() == report["cluster"] and (cluster.gpu, report["device"]) == ("CPU", "CPU")
    by_source = {x: {name for name, y in report["sources"].items() if y == x} for x in ("measured", "given")}
    assert by_source["measured"] >= {"gemm_tflops", "attention_tflops", "hbm_gb_per_s", "launch_us"}
    assert by_source["given"] >= {*WIRES, "gpus_per_node"}
    assert all(getattr(cluster, name) == value_of(preset, name) for name in by_source["given"])
    assert cluster.gemm_tflops < preset.constants.gemm_tflops / 10
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{}/c.txt", "must end in one of .toml"),
        ("{}/no/c.toml", "cannot be written"),
        ("{}/c.toml --cluster p6", "not a preset"),
    ],
)
def test_bad_arguments_are_refused_before_the_work(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr(calibration, "calibrate", None)
    done = run(f"calibrate --device cpu -o {arguments.format(tmp_path)}")
    assert done.exit_code == 2 and cause in done.stderr and not list(tmp_path.iterdir())


def wires_of_two_nodes():
    found = starting_point(CPU, 2, None)
    with mock.patch.object(links, "_CPU_BYTES", (2**10, 2**16)):
        calibration.measure_wires(found, Clock(join_world()), 2, lambda _: None)
    return found.cluster, [found.sources[name] for name in WIRES], {x.what for x in found.samples}


@pytest.mark.slow
def test_real_ranks_measure_both_wires_and_agree(ranks):
    first, *others = ranks.run(4, wires_of_two_nodes)
    assert others == [first] * 3 and first[1] == ["measured"] * 4
    assert {"all_gather of 1.0 KiB inside a node", "reduce_scatter of 64.0 KiB across nodes"} <= first[2]


@pytest.mark.slow
def test_under_torchrun_one_rank_reports_and_writes(tmp_path):
    command = (
        f"-m torch.distributed.run --standalone --nproc-per-node 2 -m parcomp calibrate -o {tmp_path}/c.json"
    )
    done = subprocess.run(
        [sys.executable, *command.split(), "--device=cpu", "--json"],
        cwd=ROOT,
        env=clean_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ranks"] == Cluster.load(tmp_path / "c.json").gpus_per_node == 2
    assert [report["sources"][name] for name in WIRES] == ["measured", "measured", "assumed", "assumed"]
    assert report["sources"]["gpus_per_host_link"] == "measured" and os.listdir(tmp_path) == ["c.json"]
