"""The monitor's figures are those of the calls that ran, and it costs the steps between reports nothing."""

import collections
import contextlib
import json
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import parcomp
from parcomp import Monitor, ParcompError
from parcomp.monitor import calls, memory
from parcomp.runtime import waits
from tests.models import padded, tiny, tokens
from tests.monitor.loop import FLOPS_A_TOKEN, Model, batch, compiled, train
from tests.public_keys import pinned
from tests.ranks import kept, on_ranks
from tests.runtime.graphs import replaying

PLACES = ("loading", "forward", "backward", "clipping", "the end")
NAP = 0.4


@pytest.fixture(scope="module")
def model():
    return compiled(recompute="full")


def on_these_ranks(**plan):
    key = "monitor", *plan.items()
    if key not in kept:
        kept[key] = compiled(**plan)
        train(kept[key])
    return kept[key]


def flops(record):
    return record["tflops_per_gpu"] * 1e12 * record["step_s"]


def test_rates_count_trained_tokens_and_no_recomputation(model):
    assert "recomputed" in model.generated_code
    train(model)
    traces, before = model.forward._traces, time.perf_counter()
    monitor = Monitor(model, every=2, terminal=False)
    train(model, batch(4, 8), batch(2, 5))
    assert model.forward._traces == traces
    assert monitor.step(loss=torch.tensor([1.0]), rate=3) is None
    model(*batch())  # never has a backward
    time.sleep(0.1)
    train(model, batch(3, 6))
    record = monitor.step(loss=torch.tensor(2.0, requires_grad=True))
    assert 0.1 < 2 * record["step_s"] < time.perf_counter() - before
    assert (record["step"], record["tokens_per_step"]) == (2, (32 + 10 + 18) / 2)
    assert record["tokens_per_s"] == pytest.approx(30 / record["step_s"])
    assert flops(record) == pytest.approx(30 * FLOPS_A_TOKEN)
    assert record["values"] == {"loss": 1.5, "rate": 3.0}
    pinned("Monitor.step predicted", pinned("Monitor.step", record)["predicted"])

    monitor.step()
    idle = monitor.step()
    assert (idle["tokens_per_s"], idle["predicted"], idle["values"]) == (0, None, {})


def test_many_sizes_are_priced_by_a_few(model):
    monitor = Monitor(model, every=1, terminal=False)
    train(model, *(batch(2, length) for length in range(2, 42)))
    with mock.patch.object(calls, "_Price", wraps=calls._Price) as priced:
        record = monitor.step()
    assert priced.call_count == 9 and record["tokens_per_step"] == 1720
    assert flops(record) == pytest.approx(1720 * FLOPS_A_TOKEN)
    train(model, *[batch(2, 41)] * 40)
    assert monitor.step()["predicted"]["peak_bytes"] == record["predicted"]["peak_bytes"]


@pytest.mark.parametrize("degree", ["tp", pytest.param("cp", marks=pytest.mark.slow)])
@on_ranks(4)
def test_the_prediction_is_that_of_explain(degree):
    cluster = parcomp.Cluster(gpu="H100-80GB", gpus_per_node=4, network_gbps=400)
    model = on_these_ranks(shard=2, **{degree: 2}, accumulate=2, cluster=cluster, cuda_graphs="none")
    monitor = Monitor(model, every=1, terminal=False)
    train(model, batch(), batch())
    record = monitor.step(rank=dist.get_rank())
    assert (record["tokens_per_step"], record["values"]) == (2 * 2 * 32, {"rank": 1.5})
    assert flops(record) == pytest.approx(2 * 2 * 32 * FLOPS_A_TOKEN / 4)
    assert record["mfu"] == pytest.approx(record["tflops_per_gpu"] / 989, rel=1e-3)
    if dist.get_rank() == 0:
        report = parcomp.explain(Model(), model.plan, example=batch())
        for key in (
            "step_s",
            "tokens_per_s_per_gpu",
            "tflops_per_gpu",
            "mfu",
            "exposed_comm_s",
            "peak_bytes",
        ):
            assert record["predicted"][key] == pytest.approx(getattr(report, key)), key


def test_a_call_that_replays_graphs_is_priced_so():
    with replaying():
        model = compiled()
        monitor, predicted = Monitor(model, every=1, terminal=False), []
        for _ in range(2):
            train(model)
            predicted.append(monitor.step()["predicted"]["step_s"])
    assert predicted[1] < predicted[0]


@pytest.mark.slow
def test_padding_that_is_dropped_counts_as_tokens_and_not_as_work():
    model = parcomp.compile(tiny(), parcomp.Plan(precision="fp32"))
    monitor, records = Monitor(model, every=1, terminal=False), []
    short = padded(0, "right", rows=4, length=128)
    short["attention_mask"][:, 60:], short["labels"][:, 60:] = 0, -100
    for each in (tokens(0, 4, 128), short):
        model(**each).loss.backward()
        records.append(monitor.step())
    assert [x["tokens_per_step"] for x in records] == [512, 512]
    assert 0.3 < flops(records[1]) / flops(records[0]) < 0.8


def check_the_sleeper_is_found(model, places):
    monitor, world = Monitor(model, every=2, terminal=False), dist.get_world_size()
    for turn, place in enumerate(places):
        sleeper = (turn + 1) % world

        def pause(where, late=(sleeper, place)):
            time.sleep(NAP * ((dist.get_rank(), where) == late))

        train(model)
        monitor.step()
        train(model, pause=pause)
        record = monitor.step()
        assert record["slowest_rank"] == sleeper, (place, record)
        assert NAP / 4 < record["slowest_by_s"] < record["step_s"], (place, record)


@on_ranks(4)
def test_the_slowest_rank_is_the_one_that_sleeps():
    cluster = parcomp.Cluster(gpu="H100-80GB", gpus_per_node=4, network_gbps=400)
    model = on_these_ranks(shard=2, tp=2, accumulate=2, cluster=cluster, cuda_graphs="none")
    check_the_sleeper_is_found(model, PLACES)


@pytest.mark.slow
@pytest.mark.parametrize("plan", [{"shard": 1}, {"shard": 4, "collectives": "hierarchical", "nodes": 2}])
@on_ranks(4)
def test_the_sleeper_is_found_under_other_plans(plan):
    check_the_sleeper_is_found(on_these_ranks(**plan), PLACES)


@on_ranks(2)
def test_steps_that_do_not_report_neither_communicate_nor_read_a_tensor():
    model = on_these_ranks()

    def counted(end):
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            end(loss=train(model))
        names = (event.name for event in trace.events())
        return collections.Counter(x for x in names if x.startswith(("c10d::", "aten::item", "aten::_local")))

    alone, monitor = counted(dict), Monitor(model, every=3, terminal=False)
    assert any(name.startswith("c10d::") for name in alone)
    assert [counted(monitor.step) == alone for _ in range(4)] == [True, True, False, True]
    monitor.close()
    assert not waits._running and not model.forward._watchers
    with pytest.raises(ParcompError, match="closed"):
        monitor.step()


@on_ranks(2)
def test_flushes_on_any_rank_are_told_when_they_begin():
    model, counts = on_these_ranks(), iter([5, 5, 7, 8, 8, 1] if dist.get_rank() else [0] * 6)

    def stats(device):
        peaks = {"allocated_bytes.all.peak": 10 + dist.get_rank(), "reserved_bytes.all.peak": 20}
        return peaks | {"num_alloc_retries": next(counts)}

    on_gpu, told, records = memory.allocator, [], []
    with (
        mock.patch.object(torch.cuda, "memory_stats", stats),
        mock.patch.object(memory, "allocator", lambda _: on_gpu(torch.device("cuda"))),
    ):
        monitor = Monitor(model, every=1, terminal=False)
        for _ in range(5):
            with warnings.catch_warnings(record=True, action="always") as said:
                records.append(monitor.step())
            told += [str(x.message).partition(". ")[0] for x in said]
    assert [x["cache_flushes"] for x in records] == [0, 2, 1, 0, 1]
    assert (records[0]["peak_bytes"], records[0]["reserved_bytes"]) == (11, 20)
    expected = [f"the CUDA allocator began to flush its cache by step {n}, on rank 1" for n in (2, 5)]
    assert told == ([] if dist.get_rank() else expected)


@pytest.mark.parametrize("world", [2])
@on_ranks()
def test_bad_arguments_raise_on_every_rank(world, tmp_path):
    model = on_these_ranks()
    (tmp_path / "file").touch()
    for arguments, message in [
        ({"every": 0}, "every=0"),
        ({"every": 2.5}, "every=2.5"),
        ({"start": -1}, "start=-1"),
        ({"every": 1 + dist.get_rank()}, "same every and start"),
        ({"tensorboard": True}, "Use a path"),
        ({"jsonl": tmp_path}, "jsonl=.* cannot be written"),
        ({"jsonl": tmp_path / "file" / "log"}, "cannot be written"),
    ]:
        with pytest.raises(ParcompError, match=message):
            Monitor(model, **arguments)
    missing = mock.patch.dict(sys.modules, {"torch.utils.tensorboard": None})
    with missing, pytest.raises(ParcompError, match="needs the tensorboard package"):
        Monitor(model, tensorboard=tmp_path)
    with pytest.raises(ParcompError, match="compiled model"):
        Monitor(Model())
    for value in (torch.zeros(2), "low"):
        with pytest.raises(ParcompError, match="loss is a"):
            Monitor(model).step(loss=value)


def test_a_resumed_run_goes_on_in_its_file_and_on_the_terminal(model, tmp_path, capsys):
    path = tmp_path / "logs" / "run.jsonl"
    train(model)
    first = Monitor(model, every=1, jsonl=path, terminal=False).step()
    with path.open("a") as file:
        file.write('{"step": 2, "tok')
    monitor = Monitor(model, every=5, start=9, jsonl=path)
    train(model)
    record = monitor.step(loss=float("nan"))
    before, _, after = path.read_text().splitlines()
    assert json.loads(before) == first and json.loads(after) == record | {"values": {"loss": None}}
    assert (record["step"], record["tokens_per_step"], record["slowest_rank"]) == (10, 32, 0)
    assert 2**26 < record["host_peak_bytes"] < 2**36
    heading, line = capsys.readouterr().out.splitlines()
    assert record["predicted"]["gpu"] in heading
    assert line.startswith("step 10 | loss nan | ") and all(
        x in line for x in ("tokens/s [", "TFLOP/s", "host")
    )

    path.unlink()
    path.mkdir()
    with pytest.warns(UserWarning, match="could not write"):
        assert [monitor.step() for _ in range(5)][-1]["step"] == 15


def test_tensorboard_reads_what_was_reported(model, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with contextlib.closing(
        Monitor(model, every=1, start=6, terminal=False, tensorboard=tmp_path)
    ) as monitor:
        record = monitor.step(loss=train(model))
        events = reader.EventAccumulator(str(tmp_path)).Reload()
    groups = {"measured": record, "predicted": record["predicted"], "values": record["values"]}
    for tag in ("measured/tokens_per_s", "measured/slowest_rank", "predicted/mfu", "values/loss"):
        group, name = tag.split("/")
        assert [(x.step, x.value) for x in events.Scalars(tag)] == [(7, pytest.approx(groups[group][name]))]
