"""The cost model prices a pipeline, the planner chooses one, and reports show it."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest

import parcomp
from parcomp import Plan
from parcomp.cost import allocations
from parcomp.cost.memory import resident
from parcomp.measure.comparison import compare
from parcomp.measure.rehearsal import rehearse
from parcomp.pictures import perfetto
from parcomp.plan.machine import Machine
from parcomp.planner.search import best
from parcomp.planner.study import Study
from tests.models import on_meta, ragged, tiny, tokens
from tests.oracle import Trial, one_batch
from tests.planner.studies import wide
from tests.planner.test_memory import Allocations
from tests.ranks import on_ranks
from tests.stages.test_language_models import EXAMPLE, slow

PLAN = Plan(pp=2, shard=4, batch=8, microbatches=8, seq_len=4096, offload="none", cluster="p4de")


def priced(**fields):
    plan = replace(PLAN, **fields)
    return wide(plan).price(plan)


def test_the_first_stages_activations_do_not_grow_with_the_microbatches():
    few, many = (priced(batch=n, microbatches=n).at(0).placed.memory for n in (4, 64))
    assert many.at_peak["activations"] == few.at_peak["activations"]
    assert many.peak - few.peak == 60 * 4096 * 8 * 2  # the ids and the labels
    one = priced(batch=1, microbatches=1).at(0).placed.memory.at_peak["activations"]
    assert 1.8 < few.at_peak["activations"] / one < 2.2


def test_the_bubble_shrinks_with_microbatches_and_with_interleaving():
    def idle(**fields):
        timeline = priced(**fields).timeline
        busy = sum(x.stop - x.start for x in timeline.passes.values()) / 2
        return 1 - busy / max(x.stop for x in timeline.passes.values())

    # Beside the (pp - 1) / (microbatches + pp - 1) of equal stages, the head unbalances them.
    assert 1 / 3 < idle(batch=2, microbatches=2) < 0.42
    assert 1 / 9 < idle() < 0.2
    assert idle(batch=2, microbatches=2, interleave=3) < 0.3
    whole, split = priced(pp=1, microbatches="auto").timeline, priced().timeline
    assert split.model_flops == pytest.approx(whole.model_flops / 2, rel=1e-6)


@slow
def test_a_large_head_takes_the_place_of_layers():
    def first_stage(vocabulary):
        model = on_meta(layers=8, hidden=2048, vocab_size=vocabulary)
        return parcomp.explain(model, replace(PLAN, seq_len=1024)).pipeline_parallelism[0]

    assert first_stage(128) == "Stage 0 has root to model.layers.3."
    assert first_stage(64000) == "Stage 0 has root to model.layers.4."


@slow
def test_the_planner_takes_a_pipeline_only_where_the_network_is_slow():
    def chosen(network_gbps):
        cluster = parcomp.Cluster(gpu="A100-80GB", gpus_per_node=1, network_gbps=network_gbps)
        plan = Plan(pp="auto", nodes=2, seq_len=512, global_tokens=2**15, cluster=cluster)
        return best(wide(plan), plan).plan

    assert chosen(10).pp == 2 and chosen(10).batch == 64
    assert chosen(3200).pp == 1


def test_reports_and_pictures_show_the_stages():
    plan = replace(PLAN, keep_gathered=0, seq_len=128, shard=2, tp=2)
    report = parcomp.explain(on_meta(layers=4), plan)
    parts = report.compute_s, report.exposed_comm_s, report.slowdown_s, report.launch_s, report.bubble_s
    assert sum(parts) + report.optimizer_s == pytest.approx(report.step_s)
    assert [x.count for x in report.collectives if x.operation == "send"] == [8]
    assert {
        x.count % 8 for x in report.collectives if x.operation == "all_gather" and "layers" in x.subject
    } == {0}
    assert "1F1B" in str(report)
    assert "Stage 1 has model.layers." in str(report) and "waiting for other stages" in str(report)
    events = json.loads(perfetto.render(priced().estimate, "a test"))["traceEvents"]
    assert sum(" in stage " in event["name"] for event in events) == 2 * 2 * 8


@slow
@on_ranks(2)
def test_ranks_follow_the_first_ones_choice():
    cluster = parcomp.Cluster(gpus_per_node=1, network_gbps=0.01)
    trial = Trial(tiny(), example=EXAMPLE, pp="auto", chosen_pp=2, batch=8, seq_len=16, cluster=cluster)
    trial.check(one_batch(ragged))


@slow
@on_ranks(2)
def test_a_call_that_one_stage_cannot_hold_is_refused_by_all():
    batch, machine = tokens(0, rows=8, length=64), Machine(2, parcomp.Cluster(), 2, on_gpu=False)
    plan = Plan(pp=2, shard=1, recompute="none", offload="none")
    study = Study.of(tiny(), plan, batch, machine)
    least, most = sorted(study.price(plan).at(place).placed.memory.peak for place in range(2))
    model = parcomp.compile(tiny(), replace(plan, memory=(least + most) // 2))
    with pytest.raises(parcomp.PlanError, match=r"does not fit\. In stage"):
        model(**batch)
    model(**tokens(0, rows=2, length=8)).loss.backward()


@slow
@pytest.mark.parametrize("plan", [{}, {"interleave": 2, "recompute": "full"}, {"precision": "bf16"}], ids=str)
@on_ranks(2)
def test_the_predicted_peak_is_the_measured_one(plan):
    batch = tokens(0, rows=16, length=96)
    model = parcomp.compile(tiny(layers=4), Plan(pp=2, optimizer_bytes=0, **plan), example=batch)
    with Allocations() as measured:
        sys.settrace(measured.trace)
        try:
            model(**batch).loss.backward()
        finally:
            sys.settrace(None)
    allocations._known.clear()
    with mock.patch.object(allocations, "_scratch", return_value=0):
        machine = Machine(2, parcomp.Cluster(), 2, on_gpu=False)
        study = Study.of(tiny(layers=4), model.plan, batch, machine)
        own = study.price(model.plan).at(model.forward._shards.mesh.pp_rank).placed
    allocations._known.clear()
    before = resident(own.program.storage, model.plan)[0]
    predicted = own.memory.peak - (before.total() - before["gradients"])
    predicted -= sum(x.nbytes for x in batch.values())  # which were there before
    assert predicted == pytest.approx(measured.peak, rel=0.05), (predicted, measured.peak)


@slow
@pytest.mark.parametrize("fields", [{}, {"tp": 2, "shard": 2, "interleave": 2}], ids=str)
def test_the_first_stage_can_be_rehearsed(fields):
    plan = replace(PLAN, seq_len=16, **fields)
    study = Study.offline(on_meta(layers=4, tie_word_embeddings=True), plan)
    outcome = best(study, plan).at(0)
    found = compare(outcome, rehearse(study, outcome, steps=1))
    assert found.failure is None and found.predicted.free_wire_step_s > 0
