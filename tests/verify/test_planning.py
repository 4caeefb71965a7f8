"""A check of a cluster's plan does on a small scale what the planner would have the real job do."""

import json
from unittest import mock

import pytest
from typer.testing import CliRunner

from parcomp import Plan
from parcomp.cli.app import app
from parcomp.verify import check, rank


def examine_and_show(call):
    """Also gives the code of each case."""
    codes, step = [], rank.run_step

    def run_step(model, *arguments):
        step(model, *arguments)
        codes.append(model.generated_code)

    with mock.patch.object(rank, "run_step", run_step):
        return call(), codes


@pytest.fixture
def verify(ranks, monkeypatch):
    codes = []

    def launch(call, size, gpus, timeout):
        found = ranks.run(size, examine_and_show, call)
        codes.extend(found[0][1])
        return [findings for findings, _ in found]

    def run(line):
        done = CliRunner().invoke(app, f"verify --device cpu --json {line}", catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        report = json.loads(done.stdout)
        return report["plan"], " ".join(report["notes"]), codes

    monkeypatch.setattr(check, "launch", launch)
    return run


def test_a_budget_that_makes_the_job_recompute_makes_the_check_do_so(verify):
    line = (
        "--shard 4 --batch 64 --memory 2500kB --offload none --collectives hierarchical --nodes 2 --ranks 4"
    )
    plan, notes, (code,) = verify(f"tests.report.factories:stack {line}")
    assert "value by value" in notes and "the ranks play 2 nodes of 2" in notes
    assert (plan["recompute"], plan["nodes"], plan["batch"]) == ("auto", 2, None)
    assert any("tanh" in line and line.endswith("recomputed") for line in code.splitlines())


@pytest.mark.slow
def test_a_plan_for_128_nodes_is_checked_with_all_that_it_does(verify, tmp_path):
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    job = {"nodes": 128, "cluster": "p4d", "batch": 4, "seq_len": 4096, "global_tokens": 2**25}
    job |= {"shard": 4, "memory": "12GiB", "host_memory": "100GiB", "keep_gathered": 2, "prefetch": 3}
    Plan(**job, collectives="hierarchical", recompute="auto", gradient_buffers=1).save(tmp_path / "plan.toml")
    plan, notes, codes = verify(f"{tmp_path} {tmp_path / 'plan.toml'} --ranks 4")
    assert (plan["offload"], plan["keep_gathered"], plan["accumulate"]) == ("activations", 1, 2)
    assert "value by value" in notes and all("host.offload" in code for code in codes)
