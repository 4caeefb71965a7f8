"""The benchmarks compare like with like, and their checks can fail."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.cases import CASES
from benchmarks.curves import follows
from benchmarks.peers import drop_causal_mask
from benchmarks.rehearsal import faults
from benchmarks.report import LOSS_GAP, Result, disagreements, table
from benchmarks.weights import draw_weights, empty_llama, install

ROOT = Path(__file__).parents[1]


def benchmark(name, *arguments):
    return subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--device", "cpu", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


def unmodified(case):
    model = empty_llama(case.config)
    install(model, draw_weights(model, torch.device("cpu"), repeat=case.ranks > 1))
    generator = torch.Generator().manual_seed(0)
    return model, torch.randint(model.config.vocab_size, (case.batch, case.length), generator=generator)


@pytest.fixture(scope="module")
def tiny_run(tmp_path_factory):
    file = tmp_path_factory.mktemp("step") / "step.json"
    run = benchmark("step", "tiny", "tiny-sharded", "--only", "parcomp,fsdp2", "--json", file)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout, json.loads(file.read_text())


@pytest.mark.parametrize("name", ["tiny", "tiny-sharded"])
def test_both_sides_compute_the_unmodified_models_loss(tiny_run, name):
    model, tokens = unmodified(CASES[name])
    expected = model(input_ids=tokens, labels=tokens).loss.item()
    first = {result["name"]: result["losses"][0] for result in tiny_run[1][name]["results"]}
    assert first == pytest.approx({"parcomp": expected, "fsdp2": expected}, abs=5e-3)


def test_one_rank_steps_train_the_model(tiny_run):
    for result in tiny_run[1]["tiny"]["results"]:
        assert result["losses"][-1] < result["losses"][0] - 3 * LOSS_GAP
    assert tiny_run[0].count("The losses agree.") == 2


def test_a_contender_that_hangs_is_reported_and_the_rest_still_get_their_turn():
    run = benchmark("step", "tiny", "--only", "parcomp,fsdp2", "--timeout", "0.01")
    assert run.returncode == 1
    assert "parcomp: FAILED, no answer" in run.stdout
    assert "fsdp2: FAILED, no answer" in run.stdout


def test_an_unknown_contender_is_refused_with_the_choices():
    run = benchmark("step", "tiny", "--only", "fsdp3")
    assert run.returncode == 2
    assert "fsdp2-liger" in run.stderr


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("1b", 1_235_814_400), ("135m", 134_515_008), ("7b", 6_738_415_616), ("70b", 68_976_648_192)],
)
def test_cases_have_the_published_parameter_counts(name, parameters):
    assert empty_llama(CASES[name].config).num_parameters() == parameters


def test_peers_attend_causally_with_no_mask_even_when_traced():
    model, tokens = unmodified(CASES["tiny"])
    expected = model(tokens).logits
    drop_causal_mask(model)
    masks = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    torch.testing.assert_close(torch.compile(model, backend="eager")(tokens).logits, expected)
    assert masks == [None]


@pytest.mark.parametrize("losses", [[9.0, 9.0, 9.0], [9.1, 8.5, 8.0], [9.0, 8.5, math.nan]])
def test_a_contender_that_does_not_train_or_computes_something_else_disagrees(losses):
    peer = Result("fsdp2", losses=[9.0, 8.5, 8.0])
    assert disagreements([Result("parcomp", losses=[9.001, 8.51, 7.99]), peer]) == []
    (line,) = disagreements([Result("parcomp", losses=losses), peer])
    assert line.startswith("parcomp has loss")


def test_ratios_are_against_the_best_and_the_leanest_peer_inside_the_budget():
    figures = {"parcomp": (100, 15), "fast": (125, 36), "lean": (200, 20), "greedy": (50, 60)}
    results = [Result(name, [ms], [1.0], gib) for name, (ms, gib) in figures.items()]
    lines = table(CASES["7b"], [*results, Result("broken", error="out of memory")]).splitlines()
    cells = [cell.strip() for cell in lines[4].split("|")]
    assert (cells[1], cells[4], cells[6]) == ("parcomp", "1.250", "0.750")
    assert "greedy (over budget)" in lines[7]
    assert lines[-1] == "broken: FAILED, out of memory"


@pytest.mark.parametrize(("last", "verdict"), [(2.01, True), (2.1, False), (1.9, False), (math.nan, False)])
def test_a_curve_follows_only_inside_its_bound(last, verdict):
    assert follows([3.0, last], [3.0, 2.0], "peer", [(0, 1, 0.01), (1, 2, 0.01)]) is verdict


@pytest.mark.parametrize(
    ("peak", "step", "count"), [(-0.029, 0.069, 0), (0.031, 0, 1), (0, -0.071, 1), (None, math.nan, 2)]
)
def test_a_rehearsal_passes_only_with_both_figures_inside_their_bounds(peak, step, count):
    assert len(faults({"failure": None, "peak_error": peak, "step_error": step})) == count


@pytest.mark.slow
def test_rehearsals_are_resumed_and_a_cpu_cannot_pass(tmp_path):
    first = benchmark("rehearsal", "tiny", "--out", tmp_path)
    assert first.returncode == 1 and "tiny: FAILED, the peak was not measured" in first.stdout, first.stderr
    before = json.loads((tmp_path / "rehearsal.json").read_text())
    second = benchmark("rehearsal", "tiny", "tiny-sharded-no-offload", "--out", tmp_path)
    rows = json.loads((tmp_path / "rehearsal.json").read_text())
    assert "Wrote" in first.stdout and "Wrote" not in second.stdout and rows["tiny"] == before["tiny"]
    row = rows["tiny-sharded-no-offload"]
    assert (row["ok"], row["world"], row["plan"]["offload"], row["predicted"]["gpu"]) == (
        True,
        4,
        "none",
        "CPU",
    )
