"""The cost model prices expert parallelism, the planner chooses it, and reports show it."""

import functools
import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import parcomp
from parcomp import Plan
from parcomp.cli.app import app
from parcomp.ir.graph import packet, val
from parcomp.ir.operators import ops
from parcomp.measure import rehearsal
from parcomp.plan.machine import Machine
from parcomp.planner.search import search
from parcomp.planner.study import Study
from parcomp.report.inquiry import inquire
from tests.models import on_meta, ragged, tiny, tiny_config, tokens
from tests.oracle import Trial, one_batch
from tests.planner.studies import wide
from tests.ranks import on_ranks

slow = pytest.mark.slow
LAYERS, HIDDEN, WIDTH, EXPERTS, CHOSEN = 2, 2048, 4096, 16, 2
SIZES = Plan(batch=1, seq_len=2048, recompute="none", offload="none")


@functools.cache
def _study():
    widths = {"num_attention_heads": 16, "head_dim": 128, "intermediate_size": WIDTH}
    return Study.offline(on_meta("mixtral", hidden=HIDDEN, num_local_experts=EXPERTS, **widths), SIZES)


def priced(**fields):
    plan = replace(SIZES, **fields)
    return _study().on(Machine.described(plan)).price(plan)


def sent(outcome, group):
    found = (x for interval in outcome.timeline.intervals.values() for x in interval.transfers)
    return [(x.operation, x.bytes, x.ranks) for x in found if x.group == group]


def test_tokens_travel_in_place_of_the_experts_weights():
    sharded, dealt = priced(shard=16, nodes=2), priced(shard=16, ep=8, nodes=2)
    assert dealt.timeline.model_flops == pytest.approx(sharded.timeline.model_flops, rel=1e-9)
    state = [x.placed.memory.at_peak["optimizer"] for x in (sharded, dealt)]
    assert state[1] == pytest.approx(state[0], rel=1e-4)
    assert dealt.placed.memory.at_peak["buffers"] < sharded.placed.memory.at_peak["buffers"] / 4
    # There and back, in both passes.
    rows = ("all_to_all", 2048 * CHOSEN * HIDDEN * 2, 8)
    assert sent(dealt, "ep").count(rows) == 4 * LAYERS and not sent(sharded, "ep")
    own = EXPERTS // 8 * 3 * HIDDEN * WIDTH
    moved = [("all_gather", 2 * own, 2)] * 2 * LAYERS + [("reduce_scatter", 4 * own, 2)] * LAYERS
    assert sorted(sent(dealt, "expert shard")) == moved and not sent(dealt, "expert replicas")
    replicated = priced(shard=8, ep=8, nodes=2)
    assert sent(replicated, "expert replicas") == [("all_reduce", 4 * own, 2)] * LAYERS
    assert not sent(replicated, "expert shard")


def test_a_weights_gradient_is_computed_while_the_rows_return():
    layer = next(x.segment for x in priced(ep=8).placed.program.steps if x.layer is not None)
    rows = next(x for x in layer.backward if packet(x) is ops.combine and val(x).ndim == 2)
    assert packet(layer.backward[layer.backward.index(rows) + 1]) is ops.grouped_weight_grad


@slow
def test_the_planner_deals_experts_out_where_their_weights_outweigh_the_tokens():
    asked = replace(SIZES, ep="auto", nodes=2)
    found = search(_study().on(Machine.described(asked)), asked)
    assert found[0].fits and found[0].plan.ep > 1 and {x.plan.ep for x in found} == {1, 8, 16}
    dense = Plan(ep="auto", batch=1, seq_len=4096)
    assert {x.plan.ep for x in search(wide(dense), dense)} == {1}


@slow
def test_a_layer_under_a_tight_budget_keeps_what_it_received():
    outcome = priced(shard=8, ep=8, recompute="auto", memory=1, batch=32)
    layer = next(step.segment for step in outcome.placed.program.steps if step.layer is not None)
    again = [str(node.target) for node in layer.backward if node in layer.placements]
    assert "parcomp.grouped_linear.default" in again and not any("dispatch" in name for name in again)


@slow
@on_ranks(2)
def test_all_ranks_follow_the_ep_that_the_first_one_chose():
    network = parcomp.Cluster(gpus_per_node=1, network_gbps=0.01)
    trial = Trial(tiny("mixtral"), example=tokens(0), ep="auto", batch=4, seq_len=16, cluster=network)
    assert trial.model.plan.ep == 2
    trial.check(one_batch(ragged))


@slow
def test_commands_show_it(tmp_path):
    tiny_config("qwen3_moe").save_pretrained(tmp_path / "model")

    def run(command, *more):
        plan = ["--ep", "4", "--seq-len", "64", "--batch", "2"]
        result = CliRunner().invoke(app, [command, str(tmp_path / "model"), *plan, *more])
        assert result.exit_code == 0, result.stdout + result.stderr
        return result.stdout

    text = " ".join(run("explain", "--shard", "8").split())
    assert "Each of 4 ranks has 1 of 4 experts" in text and "ep: 4 ranks" in text
    assert "Experts are dealt out to 4 ep ranks, then sharded over 2." in text
    assert "ep.dispatch(" in run("code")
    assert {x["plan"]["ep"] for x in json.loads(run("search", "--tp", "1", "--json"))} == {4}
    run("graph", "-o", str(tmp_path / "graph.html"))
    assert "dispatch" in (tmp_path / "graph.html").read_text()


@slow
def test_a_rehearsal_runs_the_priced_program_on_an_even_load(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = on_meta("mixtral", vocab_size=256)
    inquiry = inquire(model, Plan(ep=4, shard=8, batch=2, seq_len=16))
    assert rehearsal.rehearse(inquiry.study, inquiry.outcome, 1, lambda stage: None).is_finite
    assert "ep.dispatch(" in model.generated_code


def test_the_account_of_tp_names_no_operator_that_the_kernels_replaced():
    report = priced(ep=2, tp=2).placed.program.report
    assert any("experts.down_proj" in line for line in report)
    assert not [line for line in report if "has no rule" in line]
