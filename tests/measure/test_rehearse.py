"""`parcomp rehearse` runs the plan that was priced, on realistic values, and fails with a reason."""

import contextlib
import functools
import gc
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from parcomp import Cluster, Plan, api, kernels
from parcomp.cli.rehearse import print_report
from parcomp.measure import device, rehearsal
from parcomp.measure.comparison import compare, on_a_free_wire
from parcomp.measure.device import Usage
from parcomp.plan.cluster import cluster_of
from parcomp.report.inquiry import inquire
from parcomp.runtime import storage
from tests.measure.factories import scaled
from tests.models import on_meta
from tests.public_keys import pinned

FACTORIES = "tests.measure.factories"
SMALL = "--device cpu --steps 1 --batch 2 --seq-len 16"
slow = pytest.mark.slow


def spy_on(monkeypatch, name, seen):
    real = getattr(kernels, name)

    @functools.wraps(real)
    def spy(first, weight, *rest, **options):
        seen.append((first.detach().float().clone(), weight.detach().float().clone()))
        return real(first, weight, *rest, **options)

    monkeypatch.setattr(kernels, name, spy)


@pytest.mark.parametrize(
    "fields",
    [
        {"nodes": 4, "shard": 8, "tp": 2, "collectives": "hierarchical", "keep_gathered": 1, "accumulate": 2},
        pytest.param({"nodes": 2, "shard": 16, "collectives": "flat", "reduce": "bf16"}, marks=slow),
        pytest.param({"nodes": 2, "shard": 1, "live_calls": 2, "precision": "fp32"}, marks=slow),
        pytest.param({"shard": 1, "tp": 4}, marks=slow),
        pytest.param({"shard": 8, "cp": 4, "cp_attention": "heads"}, marks=slow),
        pytest.param({"shard": 2, "tp": 2, "cp": 2, "cp_attention": "gather"}, marks=slow),
        pytest.param({"shard": 8, "offload": "all", "offload_horizon": 1}, marks=slow),
        pytest.param({"nodes": 128, "shard": 64, "tp": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_rank_computes_with_values_like_a_real_ones(no_gpu, monkeypatch, fields):
    monkeypatch.setattr(storage, "SMALLEST_PIECE", 64)  # so that hierarchical collectives have stages
    model = on_meta(vocab_size=256)
    inquiry, spread = inquire(model, Plan(batch=2, seq_len=16, **fields)), model.config.initializer_range
    products, norms = [], []
    spy_on(monkeypatch, "linear", products)
    spy_on(monkeypatch, "rms_norm", norms)

    def progress(stage):  # Only the last step is kept.
        products.clear(), norms.clear()

    ran = rehearsal.rehearse(inquiry.study, inquiry.outcome, 1, progress)
    assert ran.is_finite and len(ran.steps_s) == 1 and products and norms
    assert (model.data_size, model.plan.shard) == (
        8 * fields.get("nodes", 1) // (model.plan.tp * model.plan.cp),
        fields["shard"],
    )
    for x, weight in products:
        assert weight.std() == pytest.approx(spread, rel=0.3) and x.isfinite().all()
    for x, weight in norms:
        assert (weight - 1).abs().max() < 0.01 and x.abs().amax(-1).min() > 0


@slow
def test_the_report_has_both_sides_and_says_that_a_cpu_ran_it(run, config):
    done = run(f"rehearse {config} {SMALL} --nodes 2 --shard 16 --json")
    assert done.exit_code == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["device"], report["world"], report["plan"]["shard"]) == (True, "CPU", 16, 16)
    for side in ("measured", "predicted"):
        pinned(f"rehearse {side}", pinned("rehearse", report)[side])
    assert report["measured"]["steps_s"] == [report["measured"]["step_s"]]
    assert 0 < report["predicted"]["free_wire_step_s"] <= report["predicted"]["step_s"]
    assert report["measured"]["peak_bytes"] is report["peak_error"] is report["step_error"] is None
    assert "ran on a CPU" in report["notes"][0]


def test_a_plan_of_less_than_a_sequence_a_gpu_is_rehearsed(run, config):
    done = run(f"rehearse {config} --device cpu --steps 1 --seq-len 16 --global-tokens 64 --cp 2 --json")
    assert done.exit_code == 0, done.stderr
    assert json.loads(done.stdout)["plan"]["batch"] == 1


def test_a_plain_module_is_rehearsed_at_its_examples_sizes(run):
    done = run(f"rehearse {FACTORIES}:scaled --device cpu --steps 1 --shard 4")
    assert done.exit_code == 0, done.stderr
    assert "Scaled as rank 0 of 8, on one CPU" in done.stdout and "Predicted, not measured" in done.stdout


def test_the_sizes_assumed_for_a_factorys_model_are_noted(run):
    done = run(f"rehearse {FACTORIES}:adapted --device cpu --steps 1 --seq-len 16 --shard 4 --json")
    assert done.exit_code == 0, done.stderr
    assert "The plan has no batch: assuming batch=1." in json.loads(done.stdout)["notes"]


def test_values_that_are_not_finite_fail(run):
    done = run(f"rehearse {FACTORIES}:overflowing --device cpu --steps 1 --shard 4")
    assert (done.exit_code, done.stdout) == (1, "") and "not finite" in done.stderr


def test_another_program_than_the_priced_one_fails(run, monkeypatch):
    compile = api.compile
    monkeypatch.setattr(
        api, "compile", lambda m, plan, **rest: compile(m, replace(plan, keep_gathered=1), **rest)
    )
    done = run(f"rehearse {FACTORIES}:scaled --device cpu --shard 4 --keep-gathered 0")
    assert done.exit_code == 1 and "not the one that was priced" in done.stderr


def test_running_out_of_memory_exits_with_1_and_both_figures(run, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    monkeypatch.setattr(device, "usage", lambda _: Usage(37 * 2**30, 38 * 2**30, 1, 0))
    monkeypatch.setattr(device, "capped", lambda _, limit: contextlib.nullcontext(int(limit)))
    done = run(f"rehearse {FACTORIES}:scaled --device cpu --shard 4 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"], report["measured"]["step_s"]) == (1, False, None)
    assert report["measured"]["cap_bytes"] == 38 * 2**30
    assert "out of memory in a warm-up step. The predicted peak is" in done.stderr
    assert "37.0 GiB were in use (38.0 GiB reserved) of at most 38.0 GiB" in done.stderr


def test_a_plan_that_does_not_fit_exits_with_1(run):
    done = run(f"rehearse {FACTORIES}:scaled --device cpu --memory 100 --json")
    assert done.exit_code == 1 and "over its memory" in json.loads(done.stdout)["failure"]


@pytest.mark.parametrize("command", ["rehearse llama2-70b", "calibrate -o {}/cluster.toml"])
def test_without_a_gpu_nothing_is_measured(run, tmp_path, command):
    done = run(command.format(tmp_path))
    assert done.exit_code == 2 and "--device cpu" in done.stderr and not list(tmp_path.iterdir())


def test_a_rehearsal_under_torchrun_is_refused(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    done = run("rehearse llama2-7b --device cpu")
    assert done.exit_code == 2 and "without torchrun" in done.stderr


def test_a_free_wire_forgets_the_network_and_keeps_the_gpu():
    def priced(**constants):
        model, example = scaled()
        cluster = Cluster(**constants)
        plan = Plan(nodes=4, shard=32, cluster=cluster, keep_gathered=0, cuda_graphs="none")  # one schedule
        outcome = inquire(model, plan, example).outcome
        return outcome.timeline.step_s, on_a_free_wire(outcome, cluster).step_s

    usual, slow_wire, slow_gpu = priced(), priced(network_gbps=1e-4), priced(gemm_tflops=1e-6)
    assert slow_wire[0] > 10 * usual[0] and math.isclose(slow_wire[1], usual[1])
    assert slow_gpu[1] > 10 * usual[1]


@pytest.mark.parametrize(("planned", "is_noted"), [("p4d", True), ("p5en", False)])
def test_a_gpus_figures_are_compared_with_the_card_at_hand(monkeypatch, capsys, planned, is_noted):
    card = SimpleNamespace(name="NVIDIA H200", major=9, total_memory=140 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card.name)
    model, example = scaled()
    outcome = inquire(model, Plan(cluster=planned, shard=8), example).outcome
    peak, step_s = outcome.placed.memory.peak, on_a_free_wire(outcome, cluster_of("p5en")).step_s
    usage = Usage(2 * peak, 3 * peak, 0, 0)
    found = compare(outcome, rehearsal.Rehearsal(torch.device("cuda", 0), (step_s / 2,), usage, 2**30, 2**30))
    assert (found.predicted.gpu, found.failure, bool(found.notes)) == ("H200-141GB", None, is_noted)
    assert (found.peak_error, found.step_error) == pytest.approx((-0.5, 1))
    print_report("Scaled", found, found.notes)
    assert {"-50.0%", "+100.0%"} <= set(capsys.readouterr().out.split())


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{"shard": 16}, {"shard": 4, "tp": 2, "offload": "activations"}], ids=str)
def test_a_gpu_holds_what_was_predicted(fields):
    model = on_meta(layers=6, hidden=2048, vocab_size=8192, num_attention_heads=16, head_dim=128)
    inquiry = inquire(model, Plan(cluster="p5", nodes=2, batch=16, seq_len=2048, memory="16GiB", **fields))
    gc.collect()
    held = torch.cuda.memory_allocated()  # by other tests
    found = compare(inquiry.outcome, rehearsal.rehearse(inquiry.study, inquiry.outcome, 2))
    assert found.failure is None and found.measured.cap_bytes == 16 * 2**30
    assert found.measured.peak_bytes - held == pytest.approx(found.predicted.peak_bytes, rel=0.1)
    assert found.measured.pinned_bytes >= found.predicted.pinned_bytes / 2
    assert torch.cuda.get_per_process_memory_fraction() == 1
