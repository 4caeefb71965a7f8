import functools
import gc
import itertools
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from parcomp import Cluster, Plan
from parcomp.cost.operators import launch_seconds, segment_seconds
from parcomp.cost.simulate import simulate
from parcomp.ir.launch import launches
from parcomp.ir.schedule import Action, Phase
from parcomp.plan.machine import Machine
from parcomp.planner.study import Study
from tests.models import on_meta

HIDDEN, MLP, VOCAB, LAYERS, BATCH, LENGTH = 2048, 4096, 8192, 4, 2, 2048
SIZES = {"hidden": HIDDEN, "intermediate_size": MLP, "vocab_size": VOCAB, "layers": LAYERS}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
PLAN = Plan(batch=BATCH, seq_len=LENGTH, nodes=2, recompute="none", offload="none")


@functools.cache
def study(family="llama", kernels="triton", precision="bf16", **config):
    return Study.offline(
        on_meta(family, **SIZES, **HEADS, **config), Plan(kernels=kernels, precision=precision)
    )


def price(of=None, **fields):
    plan = replace(PLAN, **fields)
    return (of or study(kernels=fields.get("kernels", "triton"))).on(Machine.described(plan)).price(plan)


def llama_flops(mlp=MLP, keys=(LENGTH + 1) / 2, router=0):
    layer = 4 * HIDDEN**2 + 3 * HIDDEN * mlp + router + 2 * HIDDEN * keys
    return 6 * BATCH * LENGTH * (LAYERS * layer + HIDDEN * VOCAB)


def transfers(outcome):
    return [x for interval in outcome.timeline.intervals.values() for x in interval.transfers]


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("recompute", ["none", "auto", "full"])
def test_model_flops_are_the_textbooks_whatever_is_fused_or_recomputed(kernels, recompute):
    assert price(kernels=kernels, recompute=recompute).timeline.model_flops == pytest.approx(llama_flops())


def test_tensor_parallel_rank_has_its_share_of_the_flops():
    assert price(tp=2).timeline.model_flops == pytest.approx(llama_flops() / 2)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_only_chosen_experts_and_keys_in_the_window_count(precision):
    outcome = price(study("mixtral", precision=precision, sliding_window=100), precision=precision)
    keys = sum(min(query + 1, 100) for query in range(LENGTH)) / LENGTH
    assert outcome.timeline.model_flops == pytest.approx(llama_flops(2 * MLP, keys, router=8 * HIDDEN))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(4, 12, 3, stride=2)
        self.up = nn.ConvTranspose2d(12, 6, 2, stride=2)
        self.linear = nn.Linear(14, 5)

    def forward(self, x):
        y = self.linear(self.up(self.down(x)))
        return (y @ y.mT).sum()


def test_convolutions_and_products_have_the_flops_that_torch_counts():
    model, x = Mixed(), torch.zeros(3, 4, 16, 16)
    with FlopCounterMode(display=False) as counter:
        model(x).backward()
    plan = Plan(kernels="torch", precision="fp32")
    assert Study.offline(model, plan, (x,)).price(plan).timeline.model_flops == counter.get_total_flops()


def test_large_gemm_runs_near_the_stated_rate_and_a_view_is_free():
    outcome = price(kernels="torch", batch=16, cluster=Cluster(gemm_tflops=100))
    segment = outcome.placed.schedule.program.steps[1].segment
    seconds = {str(x.node.target): launch_seconds(x, outcome.job) for x in launches(segment, segment.forward)}
    assert seconds["aten.mm.default"] == pytest.approx(2 * 16 * LENGTH * HIDDEN * MLP / 100e12, rel=0.03)
    assert seconds["aten.t.default"] == seconds["aten.reshape.default"] == 0


def test_fusion_saves_time_and_recomputation_costs_it():
    cluster = Cluster(gemm_tflops=250, attention_tflops=200)
    plans = [{}, {"recompute": 2}, {"recompute": "full"}, {"recompute": "full", "kernels": "torch"}]
    seconds = [price(cluster=cluster, **fields).timeline.compute_s for fields in plans]
    assert seconds == sorted(set(seconds))


PLANS = [
    {},
    {"shard": 1},
    {"shard": 4, "tp": 2, "accumulate": 3},
    {"collectives": "hierarchical", "prefetch": 2, "gradient_buffers": 1, "keep_gathered": 1},
    {"shard": 8, "offload": "all", "accumulate": 2},
    {"batch": 1, "seq_len": 16},
]


@pytest.mark.parametrize("fields", PLANS)
def test_no_task_starts_before_what_it_waits_for(fields):
    outcome = price(**fields)
    times = outcome.timeline.intervals
    assert list(times) == list(outcome.placed.schedule.tasks)
    assert all(
        times[before].stop <= times[after].start for before, after in outcome.placed.schedule.dag.edges
    )
    assert all(x.stop - x.start >= sum(t.alone_s for t in x.transfers) - 1e-12 for x in times.values())


@pytest.mark.parametrize("fields", PLANS)
def test_a_steps_time_is_all_accounted_for(fields):
    outcome = price(**fields)
    line = outcome.timeline
    calls = outcome.plan.accumulate * (line.compute_s + line.slowdown_s + line.issuing_s)
    assert calls + line.exposed_comm_s + line.optimizer_s == pytest.approx(line.step_s)


def test_gathers_and_reductions_take_turns_on_their_group():
    # So slow a network that computation is nothing, and with so long a latency that its links are idle.
    outcome = price(cluster=Cluster(network_gbps=1, network_latency_us=1e5), seq_len=16)
    assert outcome.timeline.call_s == pytest.approx(sum(x.alone_s for x in transfers(outcome)), rel=1e-3)
    assert outcome.timeline.exposed_comm_s > 0.99 * outcome.timeline.call_s


def test_fast_network_is_hidden_but_for_the_ends():
    outcome = price(cluster="dgx-a100", batch=8)
    intervals = outcome.timeline.intervals
    layers = outcome.placed.schedule.program.storage.layers[1:-1]
    assert all(not x.exposed_s for task, x in intervals.items() if x.transfers and task.subject in layers)
    # Nothing can hide the first gather, nor the last reduction.
    moving = [x for x in intervals.values() if x.transfers]
    assert moving[0].exposed_s >= moving[0].transfers[0].alone_s
    assert moving[-1].exposed_s == pytest.approx(moving[-1].transfers[0].alone_s)


def test_transfers_carry_each_units_bytes():
    outcome = price(shard=8, reduce="fp32")
    storage = outcome.placed.schedule.program.storage
    whole, layers = (
        sum(x.trained.size for x in storage.units if x.is_layer or both) for both in (True, False)
    )
    found = sorted(transfers(outcome), key=lambda x: x.operation)
    totals = {
        key: sum(x.bytes for x in same)
        for key, same in itertools.groupby(found, lambda x: (x.operation, x.group, x.ranks, x.nodes))
    }
    assert totals == {
        ("all_gather", "shard", 8, 1): 2 * (whole + layers),
        ("reduce_scatter", "shard", 8, 1): 4 * whole,
        ("all_reduce", "replicas", 2, 2): 4 * whole // 8,
    }


def test_offloaded_optimizer_crosses_the_host_link_and_steps_on_the_cpu():
    usual, offloaded = price(shard=8), price(shard=8, offload="optimizer")
    size = sum(x.trained.size for x in usual.placed.schedule.program.storage.units) // 8
    assert sum(x.bytes for x in transfers(offloaded) if x.operation == "offload") == 4 * size
    assert offloaded.timeline.optimizer_s > 28 * size / 25e9 > 10 * usual.timeline.optimizer_s


def test_offloaded_values_go_and_come_back():
    outcome = price(offload="activations")
    moved = [sum(x.bytes for x in transfers(outcome) if x.operation == way) for way in ("offload", "reload")]
    assert moved[0] == moved[1] > 0


def test_gpu_cannot_run_ahead_of_the_host():
    slow, slower = (price(seq_len=16, nodes=1, cluster=Cluster(launch_us=n)).timeline for n in (2e3, 4e3))
    assert slower.call_s == pytest.approx(2 * slow.call_s, rel=0.02)
    assert slow.compute_s == slower.compute_s and slow.issuing_s > 0.8 * slow.call_s


def test_segments_time_is_that_of_its_tasks_end_to_end():
    outcome = price(tp=2, batch=16, shard=1, cluster=Cluster(overlap_slowdown=0, gpus_per_node=2), nodes=1)
    own = {t: x for t, x in outcome.timeline.intervals.items() if t.subject == 2 and t.phase is Phase.FORWARD}
    seconds = sum(x.stop - x.start for t, x in own.items() if t.action in (Action.COMPUTE, Action.EXCHANGE))
    segment = outcome.placed.schedule.program.steps[2].segment
    assert segment_seconds(segment, Phase.FORWARD, outcome.job) == pytest.approx(seconds, rel=0.03)


def test_remembered_prices_follow_the_job_and_keep_nothing_alive():
    model, plan = nn.Linear(512, 512), Plan(batch=4096)
    outcome = Study.offline(model, plan, (torch.zeros(4, 512),)).price(plan)
    schedule, job = outcome.placed.schedule, outcome.job
    slower = replace(job, cluster=replace(job.cluster, gemm_tflops=1))
    larger = replace(job, sizes={symbol: 8 * size for symbol, size in job.sizes.items()})
    usual, *others = (simulate(schedule, x).compute_s for x in (job, slower, larger))
    assert min(others) > 3 * usual
    segment = schedule.program.steps[0].segment
    references = [weakref.ref(x) for x in (segment, segment.graph, slower)]
    del outcome, schedule, job, slower, larger, segment
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
