"""The cost model prices context parallelism, the planner chooses it, and reports show it."""

from dataclasses import replace

import pytest
import torch

import parcomp
from parcomp import Plan
from parcomp.cost import network
from parcomp.cost.job import Job
from parcomp.plan import cluster_of, resolve
from parcomp.planner.advice import advise
from parcomp.planner.search import best, search
from tests.context.test_language_models import EXAMPLE, slow
from tests.models import on_meta, ragged, tiny, tokens
from tests.oracle import Trial, one_batch
from tests.planner.studies import wide
from tests.ranks import on_ranks

LONG = Plan(shard=8, batch=1, seq_len=32768, recompute="none", offload="none", cluster="p5en")


def priced(**fields):
    plan = replace(LONG, **fields)
    return wide(plan).price(plan)


def transfers(outcome):
    return [
        x for interval in outcome.timeline.intervals.values() for x in interval.transfers if x.group == "cp"
    ]


def test_a_rank_has_its_share_of_the_work_and_of_the_activations():
    whole, split = priced(), priced(cp=4)
    assert split.timeline.model_flops == pytest.approx(whole.timeline.model_flops / 4, rel=1e-6)
    assert (
        0.25 < split.placed.memory.at_peak["activations"] / whole.placed.memory.at_peak["activations"] < 0.3
    )
    assert 0.8 < split.tokens_per_s_per_gpu / whole.tokens_per_s_per_gpu < 1
    # q, k, v and the output, in both passes of six layers.
    exchanged = [x.bytes for x in transfers(split) if x.operation == "all_to_all"]
    assert exchanged == [8192 * 4096 * 2] * (4 * 2 * 6) and not transfers(whole)


def test_an_all_to_all_across_nodes_has_only_the_senders_share_of_the_network():
    def seconds(cp):
        plan = resolve(Plan(cp=cp), world=32, on_gpu=True)
        return network.collective("all_to_all", "cp", 10**9, Job(plan, cluster_of("p4d"), 32, {})).seconds

    assert seconds(16) == pytest.approx(0.5e9 / (50e9 * 0.875 / 8), rel=0.01)
    assert seconds(8) < seconds(16) / 10


@slow
def test_the_planner_gathers_keys_where_that_is_faster():
    def chosen(kv_heads):
        widths = {"num_attention_heads": 32, "num_key_value_heads": kv_heads, "head_dim": 128}
        model, plan = on_meta(hidden=4096, **widths), Plan(cp=16, nodes=2, shard=16, batch=1, seq_len=65536)
        report = parcomp.explain(model, plan)
        other = "heads" if report.plan.cp_attention == "gather" else "gather"
        assert report.step_s < parcomp.explain(model, replace(report.plan, cp_attention=other)).step_s
        assert report.tokens_per_step == 65536 and "cp: 16 ranks across 2 nodes" in str(report)
        return report.context_parallelism[1]

    assert chosen(kv_heads=2).startswith("Attention gathers the keys")
    assert chosen(kv_heads=32).startswith("Attention trades tokens for heads")


@slow
def test_cp_is_chosen_for_more_ranks_than_rows_and_advised_for_a_row_that_does_not_fit():
    asked = Plan(cp="auto", nodes=2, seq_len=32768, global_tokens=4 * 32768)
    found = search(wide(asked), asked)
    assert found[0].fits and {x.plan.cp for x in found} == {4, 8}
    assert all(x.plan.batch * x.plan.accumulate * 16 // x.plan.cp == 4 for x in found)

    asked = Plan(shard=8, batch=1, seq_len=2**19)
    short = replace(asked, cp="auto", seq_len=4096)
    assert {x.plan.cp for x in search(wide(short), short)} == {1}
    fixed = replace(asked, cp="auto")
    assert not best(wide(asked), asked).fits and best(wide(fixed), fixed).fits
    assert any("cp" in x.change for x in advise(wide(asked), asked, best(wide(asked), asked)))


@slow
@on_ranks(4)
def test_all_ranks_follow_the_cp_that_the_first_one_chose():
    plan = {"cp": "auto", "seq_len": 16, "global_tokens": 4 * 16, "batch": 4}
    trial = Trial(tiny(), example=EXAMPLE, chosen_cp=4, **plan)
    assert trial.model.plan.cp == 4
    trial.check(one_batch(ragged))


@slow
@on_ranks(4)
def test_gradients_are_right_under_a_budget_that_mixes_placements():
    plan = {"cp": 2, "shard": 4, "batch": 4, "seq_len": 128, "precision": "fp32", "cluster": "p4d"}
    example = {name: x.repeat(1, 8) if torch.is_tensor(x) else x for name, x in EXAMPLE.items()}
    reports = [parcomp.explain(on_meta(layers=3), Plan(**plan, memory=x)) for x in (1, None)]
    memory = sum(x.peak_bytes for x in reports) // 2
    trial = Trial(tiny(layers=3), example=example, memory=memory, **plan)
    trial.check(one_batch(tokens, rows=4, length=127))
    assert ", recomputed" in trial.model.generated_code
