"""Ranks that differ in harmless ways go on, and a job that has finished ends well."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.runtime import shards, watchdog
from parcomp.runtime.bulletin import Bulletin
from parcomp.runtime.mesh import join_world
from parcomp.runtime.sharded import ShardedTensor
from tests.faults.processes import free_port, started
from tests.faults.small import Small, batch, compiled, step
from tests.oracle import Trial
from tests.ranks import ROOT, on_ranks, rank_environment
from tests.runtime.sharding import shard_range


@on_ranks(2)
def test_a_step_that_calls_its_parents_counts_once_whatever_else_a_rank_has_built():
    class Parent(torch.optim.Optimizer):
        def step(self):
            return None

    class Child(Parent):
        def step(self):
            return super().step()

    trial = Trial(Small(), example=batch(0), shard=2)
    optimizer = Child(trial.model.parameters(), {})
    if trial.rank == 0:  # torch then runs the hooks around the parent's step too.
        Parent([torch.zeros(1)], {})
    trial.check(step())
    optimizer.step()
    trial.check(step(1))


@on_ranks(2)
def test_ranks_may_list_the_gradients_of_a_norm_in_any_order():
    trial = Trial(Small(), example=batch(0), shard=2)
    trial.check(step())
    got, want = (
        torch.nn.utils.get_total_norm([x.grad for x in model.parameters()][:: -1 if trial.rank else 1])
        for model in (trial.model, trial.oracle.model)
    )
    assert got.item() == pytest.approx(want.item(), rel=1e-5)


@on_ranks(2, pool="doomed")
def test_a_norms_tensors_of_several_groups_may_come_in_any_order_too():
    join_world()
    rank, wholes, parts = dist.get_rank(), [torch.ones(4), torch.arange(4.0)], []
    for name, whole, group in zip("ab", wholes, (dist.group.WORLD, dist.new_group()), strict=True):
        part = shard_range(whole, 2 * rank, 2 * rank + 2, group)
        parts.append(ShardedTensor(part.local, replace(part.ownership, name=name)))
    order = slice(None, None, -1 if rank else 1)
    torch.testing.assert_close(list(torch._foreach_norm(parts[order])), [x.norm() for x in wholes[order]])


@on_ranks(2)
def test_compile_may_be_tried_again_after_one_rank_ran_out_of_memory():
    failing = mock.patch.object(shards, "weight_buffers", side_effect=torch.OutOfMemoryError)
    with (
        failing if dist.get_rank() else contextlib.nullcontext(),
        pytest.raises(Exception, match=r"OutOf|^$"),
    ):
        compiled(shard=2)
    Trial(Small(), example=batch(0), shard=2).check(step())


@on_ranks(2)
def test_a_log_that_cannot_be_written_does_not_stop_the_watchdog():
    compiled(shard=2)
    with mock.patch.object(sys, "stderr", mock.Mock(**{"write.side_effect": OSError})) as log:
        watchdog.current()._print("a warning")
    assert log.write.called


def test_a_note_that_has_only_its_number_hides_no_later_one():
    store = dist.HashStore()
    with contextlib.closing(Bulletin(mock.Mock(clone=lambda: store), "job")) as bulletin:
        bulletin.post("news", n=1)
        store.add("job/news/count", 1)
        bulletin.post("news", n=3)
        assert bulletin.read("news") == [{"n": 1}, {"n": 3}]
        store.set("job/news/2", '{"n": 2}')
        assert bulletin.read("news") == [{"n": 1}, {"n": 2}, {"n": 3}]


EXITING = """
import atexit, threading, time, torch, torch.distributed as dist
from parcomp.runtime.watchdog import Watchdog

class SlowStore:
    def __getattr__(self, name):
        return getattr(store, name)

    def set(self, *note):
        inside.set()
        exiting.wait()
        time.sleep(0.5)
        store.set(*note)

store, inside, exiting = dist.HashStore(), threading.Event(), threading.Event()
dist.init_process_group("gloo", store=store, rank=0, world_size=1)
dog = Watchdog(torch.device("cpu"), dist.group.WORLD, timeout=100)
# These run in reverse, around the watchdog's own.
atexit.register(lambda: print([x.name for x in threading.enumerate() if x.name.startswith("parcomp")]))
dog.start(store, "job")
atexit.register(exiting.set)
dog._bulletin._store = SlowStore()
dist.destroy_process_group()
assert inside.wait(100)
"""


def test_a_script_that_ends_while_its_rank_says_goodbye_leaves_no_thread_in_the_store():
    """Python aborts if it ends while a thread is inside a call of the store."""
    command, environment = [sys.executable, "-c", EXITING], rank_environment("gloo", 0)
    assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=200) == "[]\n"


ENDING = """
import sys, time, torch.distributed as dist, parcomp
from parcomp.checkpoint import saving
from parcomp.runtime import watchdog
from tests.faults.small import compiled

model, rank, write = compiled(shard=2), dist.get_rank(), saving._Saving.write
watchdog.current()._store_lasts = True  # as under torchrun, where a rank that leaves says so
saving._Saving.write = lambda self: (time.sleep(4 * rank), write(self))
pending = parcomp.save(sys.argv[1], {"model": model}, background=True)
time.sleep(2 * (rank == 0))
dist.destroy_process_group()
pending.wait()
"""


@pytest.mark.slow
def test_a_background_save_outlives_the_process_group(tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(
                    ["-c", ENDING, tmp_path / "run" / "step-1"],
                    rank_environment("gloo", rank) | job | {"RANK": str(rank)},
                    tmp_path / f"log-{rank}",
                    subprocess.DEVNULL,
                )
            )
            for rank in range(2)
        ]
        codes = [process.wait(400) for process in processes]
    assert codes == [0, 0], [x.read_text() for x in tmp_path.glob("log-*")]
    assert parcomp.latest(tmp_path / "run")
