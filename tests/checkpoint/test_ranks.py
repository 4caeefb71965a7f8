"""What differs between ranks, and what goes wrong on one of them."""

import contextlib
import errno
import gc
import os
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp import CheckpointError
from parcomp.checkpoint import index, saving
from parcomp.checkpoint.places import Places
from parcomp.runtime.journal import name_ranks
from parcomp.runtime.meeting import Meeting
from tests.checkpoint import runs
from tests.ranks import on_ranks

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def save_differing(path):
    rank, state = dist.get_rank(), runs.small({})
    state["data"].position, state["step"] = 10 + rank, 20 + rank
    state["model"][1].running_mean.fill_(rank + 1)
    state["data"].state_dict = lambda: {"position": 10 + rank, "left": [torch.ones(0, 2), torch.tensor(True)]}
    torch.manual_seed(rank), random.seed(rank), np.random.seed(7)
    parcomp.save(path, state)
    want = draws()
    parcomp.load(path, other := runs.small({"shard": 1}, seed=1))
    assert (other["data"].position, other["step"], draws()) == (10 + rank, 20, want)
    assert other["model"][1].running_mean.eq(rank + 1).all()
    return want


def load_on_more_ranks(path):
    state = runs.small({}, seed=1)
    runs.refuses(path, state, "data differs between the 2 data ranks that saved it.*data_size=4")
    del state["data"]
    parcomp.load(path, state)
    assert state["model"][1].running_mean.eq(1).all()
    return draws()


def test_data_ranks_keep_their_own_objects_buffers_and_generators(ranks, tmp_path):
    before = ranks.run(2, save_differing, tmp_path)
    after = ranks.run(4, load_on_more_ranks, tmp_path)
    assert after[:2] == before
    assert [len(set(column)) for column in zip(*after, strict=True)] == [4, 4, 1]


def load_seeded_by_rank(path):
    state = runs.small({})
    torch.manual_seed(dist.get_rank()), random.seed(dist.get_rank()), np.random.seed(7)
    parcomp.load(path, state)
    return draws()


def test_after_one_data_rank_generators_are_as_far_apart_as_the_program_seeded_them(ranks, tmp_path):
    parcomp.save(tmp_path, runs.small())
    want = draws()
    first, second = ranks.run(2, load_seeded_by_rank, tmp_path)
    assert first == want and [a == b for a, b in zip(first, second, strict=True)] == [False, False, True]
    assert ranks.run(2, load_seeded_by_rank, tmp_path) == [first, second]


def test_a_data_rank_finds_its_state_when_tp_changes():
    entry = {"holders": [0, 0, 2, 2]}
    assert [Places(r, 2, (r, 2), 4, [0, 0, 1, 1]).for_object("x", entry) for r in range(2)] == [0, 2]
    assert [Places(r, 8, (r // 4, 2), 4, [0, 0, 1, 1]).for_object("x", entry) for r in (3, 4)] == [0, 2]
    with pytest.raises(CheckpointError, match="data_size=4"):
        Places(0, 4, (0, 4), 4, [0, 0, 1, 1]).for_object("x", entry)
    # Ranks that now share a batch must draw alike.
    apart = {"holders": [0, 1, 2, 3]}
    assert [Places(r, 4, (r // 2, 2), 4, [0, 1, 2, 3]).for_generator(apart) for r in range(4)] == [0, 0, 1, 1]


@on_ranks(2)
def test_data_ranks_are_known_from_a_models_tensors_without_the_model(tmp_path):
    """As in a checkpoint of adapters alone."""
    state = runs.small({})
    vars(state["model"]).update(data_rank=0, data_size=1)  # what tp=2 gives, without a trace
    other = runs.small({}, seed=1)
    for part in (lambda x: dict(x["model"].named_parameters()), lambda x: x["optimizer"]):
        other["data"].position = dist.get_rank()
        parcomp.save(tmp_path, {"part": part(other), "data": other["data"]})
        runs.refuses(tmp_path, {"part": part(state), "data": state["data"]}, "has data_size=1")


@on_ranks(2)
def test_ranks_in_different_calls_all_raise(tmp_path):
    """As after `if rank == 0: model.save_pretrained(...)`, where rank 0 would wait in a collective."""
    state = runs.small({})
    with pytest.raises(
        CheckpointError, match=r"rank 0 called save_pretrained while rank 1 called parcomp.save"
    ):
        if dist.get_rank() == 0:
            state["model"].save_pretrained(tmp_path / "out")
        parcomp.save(tmp_path / "saved", state, timeout=5)
    parcomp.save(tmp_path / "saved", state)


def test_a_node_that_is_only_late_for_a_save_is_waited_for():
    store, meetings = dist.HashStore(), [Meeting("parcomp.save", CheckpointError) for _ in range(4)]
    for rank, meeting in enumerate(meetings):
        meeting.rank, meeting.size, meeting._store = rank, 4, store
    with mock.patch("warnings.warn") as warn, ThreadPoolExecutor(4) as pool:
        rolls = [pool.submit(x.take_roll, prompt=True) for x in meetings[:2]]
        while store.add(meetings[0]._key("count"), 0) < 2:
            time.sleep(0.01)
        time.sleep(0.1)  # for rank 0 to see that count
        with mock.patch("parcomp.runtime.meeting.SHORT_WAIT", 0):
            while not (warn.called or rolls[0].done()):
                time.sleep(0.01)
        assert not rolls[0].done()
        rolls += [pool.submit(x.take_roll, prompt=True) for x in meetings[2:]]
    assert [x.result() for x in rolls] == [None] * 4 and "waiting for ranks 2-3" in warn.call_args[0][0]


def test_ranks_are_named_in_runs():
    assert (name_ranks([3]), name_ranks([1, 2, 3, 7, 9, 10])) == ("rank 3", "ranks 1-3, 7, 9-10")


@on_ranks(2)
def test_a_full_disk_on_one_rank_is_an_error_on_all_and_loses_nothing(tmp_path):
    state = runs.small({})
    parcomp.save(tmp_path / "step-1", state)
    want, files = runs.contents(state), sorted(tmp_path.rglob("*"))
    runs.made_up_step(state)
    # Rank 0 syncs its own file first, and then the index.
    for rank, outcomes in (1, [FULL]), (0, [None, FULL]), (0, [None, None, None, FULL]):
        for name in "step-1", "step-2":
            broken = mock.patch("os.fsync", side_effect=outcomes if dist.get_rank() == rank else None)
            with broken, pytest.raises(CheckpointError, match=f"cannot write .*{name}: No space left"):
                parcomp.save(tmp_path / name, state, keep=1)
            dist.barrier()
            assert sorted(tmp_path.rglob("*")) == files
    runs.holds(tmp_path / "step-1", want)


@on_ranks(2)
def test_ranks_that_disagree_all_raise(tmp_path):
    rank, state = dist.get_rank(), runs.small({})
    for path, given, message in [
        (tmp_path / str(rank), state, "ranks 0 and 1 disagree about the path"),
        (tmp_path / "x", state | ({"extra": 1} if rank else {}), "disagree about the keys"),
        (tmp_path / "x", state | {"step": object() if rank else 1}, "step is a object"),
        (tmp_path / "x", {"w": state["model"][2 * rank].weight}, "disagree about the sharded tensors"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            parcomp.save(path, given)
    assert runs.names(tmp_path) == []
    parcomp.save(tmp_path / "0", state), parcomp.save(tmp_path / "1", state)
    runs.refuses(tmp_path / str(rank), state, "see different checkpoints")
    if rank == 1:
        with pytest.raises(CheckpointError, match=r"rank 0 did not call parcomp.load"):
            parcomp.load(tmp_path / "0", state, timeout=0.1)
    dist.barrier()


@on_ranks(2)
def test_damage_that_one_rank_sees_stops_all_before_any_changes(tmp_path):
    parcomp.save(tmp_path, runs.small({}))
    if dist.get_rank() == 0:
        (file,) = tmp_path.glob("*/rank-00001*")
        data = bytearray(file.read_bytes())
        data[8 + int.from_bytes(data[:8], "little")] ^= 1
        file.write_bytes(data)
    dist.barrier()
    runs.refuses(tmp_path, runs.small({}, seed=1), "rank-00001.safetensors is damaged: the checksum of")


@on_ranks(2)
def test_a_buffer_that_two_modules_share_loads_as_each_data_rank_had_it(tmp_path):
    first, second = (runs.small({}, seed=seed)["model"] for seed in (0, 1))
    first[1].running_mean.fill_(dist.get_rank() + 1)
    parcomp.save(tmp_path, {"model": first, "norm": first[1]})
    parcomp.load(tmp_path, {"model": second, "norm": second[1]})
    assert second[1].running_mean.eq(dist.get_rank() + 1).all()


@on_ranks(2)
def test_an_object_that_refuses_on_one_rank_is_put_back_on_all(tmp_path):
    parcomp.save(tmp_path, runs.small({}))
    state = runs.small({}, seed=1)
    if dist.get_rank() == 1:
        state["data"].load_state_dict = mock.Mock(side_effect=ValueError("another dataset"))
    runs.refuses(tmp_path, state, "data refused its saved state with .*another dataset")


def held_back(go):
    write = saving.write_parts
    return mock.patch.object(saving, "write_parts", lambda *args: go.wait() and write(*args))


@on_ranks(2)
def test_a_background_save_holds_the_state_of_its_call_and_issues_no_collective(tmp_path):
    state, go = runs.small({}), threading.Event()
    want, store = runs.contents(state), dist.group.WORLD.get_group_store()
    issued = dist.group.WORLD._get_sequence_number_for_group
    with held_back(go):
        pending = parcomp.save(tmp_path / "step-1", state, background=True)
        runs.made_up_step(state)
        state["model"][1].running_mean.add_(1)
        state["data"].position += 1
        assert not pending.done() and not (tmp_path / "step-1").exists()
        dist.barrier()
        before = issued()
        go.set()
        pending.wait()
    assert pending.done() and issued() == before
    runs.holds(tmp_path / "step-1", want)
    with mock.patch.object(saving.Meeting, "close", autospec=True, side_effect=saving.Meeting.close) as close:
        parcomp.save(tmp_path / "step-2", state)
    dist.barrier()
    name = close.call_args.args[0]._name
    assert not any(store.check([f"{name}/{key}"]) for key in ("0/0", "0/1", "1/verdict", "3/1", "left"))


@on_ranks(1)
def test_a_snapshot_is_freed_when_it_is_written_or_has_failed(tmp_path):
    write, seen = saving.write_parts, []

    def watched(file, parts, beat):
        seen.extend(weakref.ref(part.values.untyped_storage()) for part in parts)
        return write(file, parts, beat)

    gc.disable()
    try:
        for failure in None, OSError:  # An instance would keep its traceback.
            with (
                mock.patch.object(saving, "write_parts", watched),
                mock.patch("os.fsync", side_effect=failure),
            ):
                with contextlib.suppress(CheckpointError):
                    parcomp.save(tmp_path, {"x": torch.ones(9)}, background=True).wait()
                assert seen and not any(storage() is not None for storage in seen)
    finally:
        gc.enable()


@on_ranks(2)
def test_a_background_failure_reaches_wait_or_else_the_next_save(tmp_path):
    state = runs.small({})
    for waits in True, False:
        with mock.patch("os.fsync", side_effect=FULL if dist.get_rank() else None):
            pending = parcomp.save(tmp_path / "step-1", state, background=True)
            assert parcomp.latest(tmp_path) is None
        with pytest.raises(CheckpointError, match=r"background save of .*step-1 failed.*No space left"):
            pending.wait() if waits else parcomp.save(tmp_path / "step-2", state)
    parcomp.save(tmp_path / "step-2", state)
    assert runs.names(tmp_path) == ["step-2"]


@on_ranks(2)
def test_a_rank_that_stops_writing_is_named_and_nothing_appears(tmp_path):
    state, write = runs.small({}), saving.write_parts

    def stuck(*args):
        report = write(*args)
        time.sleep(3 * dist.get_rank())
        return report

    dist.barrier()
    with mock.patch.object(saving, "write_parts", stuck), pytest.raises(CheckpointError) as error:
        parcomp.save(tmp_path / "step-1", state, timeout=1.5)
    assert "rank 1 made no progress" in str(error.value)
    assert parcomp.latest(tmp_path) is None


@on_ranks(2)
def test_a_rank_reads_only_the_tables_of_tensors_that_it_has_a_part_of(tmp_path):
    state = {"model": runs.small({"shard": 2}, stepped=False)["model"]}
    parcomp.save(tmp_path, state)
    with mock.patch.object(index, "read_span", wraps=index.read_span) as read:
        parcomp.load(tmp_path, state)
    tables = " ".join(call.args[2] for call in read.call_args_list)
    held = {name: bool(p.local.numel()) for name, p in state["model"].named_parameters()}
    assert {name: name in tables for name in held} == held and not all(held.values())
