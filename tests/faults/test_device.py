"""What the watchdog does where the host runs ahead of its collectives, as on a GPU.

The events here finish when a test says so. tests/gpu/test_faults.py has real ones.
"""

import os
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parcomp import ParcompError
from parcomp.measure.wire import fake_world
from parcomp.runtime import collectives, turns, watchdog
from parcomp.runtime.bulletin import Bulletin
from parcomp.runtime.journal import OPENING, Turn
from parcomp.runtime.whereabouts import Place, table
from tests.ranks import ROOT, clean_environment


@pytest.fixture
def gpu(monkeypatch):
    """Rank 0 of two, whose stream has finished `done` collectives. Rank 1 only has the store."""
    gpu = types.SimpleNamespace(
        recorded=0, done=0, events=0, exited=threading.Event(), store=dist.HashStore()
    )

    class Event:
        def __init__(self):
            gpu.events += 1

        def record(self, stream):
            self.number = gpu.recorded = gpu.recorded + 1

        def query(self):
            return self.number <= gpu.done

    monkeypatch.setattr(torch.cuda, "Event", Event)
    for name in ("current_stream", "set_device", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(watchdog, "has_backend_failed", lambda *_: False)
    monkeypatch.setattr(watchdog, "os", mock.Mock(wraps=os, environ={}, _exit=lambda _: gpu.exited.set()))
    monkeypatch.setattr(watchdog, "ANSWER_WITHIN", 0.0)
    monkeypatch.setattr(watchdog, "EXIT_AFTER", 0.0)
    with fake_world(2):
        gpu.dog = watchdog.Watchdog(torch.device("cuda", 0), dist.group.WORLD, timeout=1000)
        gpu.dog._tick = 0.01
        yield gpu
    if gpu.dog._thread.is_alive():
        gpu.dog._thread.join()


def issue(gpu, *subjects):
    gpu.dog.journal.turn = gpu.dog.journal.latest = Turn(1, "call 1")
    for subject in subjects:
        with turns.about(subject):
            collectives.all_reduce_sum(torch.zeros(1), dist.group.WORLD)


def test_the_first_unfinished_collective_is_named_and_the_process_ends(gpu, capsys):
    issue(gpu, "a", "b", "c")
    gpu.done, gpu.dog.timeout = 1, 0.05
    gpu.dog.start(gpu.store, "job")
    assert gpu.exited.wait(60)
    said = capsys.readouterr().err
    assert said.startswith(
        "parcomp, rank 0: rank 0 waited for 0.05 s for rank 1 in the all-reduce of b, in call 1."
    )
    assert "rank 1: no answer" in said


def test_an_error_that_nccl_has_seen_is_not_waited_out(gpu, capsys, monkeypatch):
    issue(gpu, "a")
    monkeypatch.setattr(watchdog, "has_backend_failed", lambda *_: True)
    gpu.dog.start(gpu.store, "job")
    assert gpu.exited.wait(60)
    assert "NCCL reports an error on rank 0, which was waiting for rank 1 in the" in capsys.readouterr().err


def test_an_error_in_a_later_collective_names_the_one_that_holds_the_rank_up(gpu):
    issue(gpu, "a", "b")
    gpu.done = 1
    closed = mock.patch.object(dist, "all_reduce", side_effect=RuntimeError("closed by remote peer"))
    with closed, pytest.raises(ParcompError, match=r"for rank 1 in the all-reduce of b, .* and got .*closed"):
        issue(gpu, "c")


def test_an_opening_is_read_only_once_the_device_has_got_there(gpu):
    journal = gpu.dog.journal
    journal.turn = Turn(1, "call 1")
    entry = journal.open(OPENING, dist.group.WORLD)
    entry.extremes = torch.tensor([7, -5])
    journal.close(entry)
    gpu.dog.check()
    gpu.done = 1
    with pytest.raises(ParcompError, match="out of step"):
        gpu.dog.check()


def test_events_are_used_again(gpu):
    for _ in range(50):
        issue(gpu, "a", "b")
        gpu.done = gpu.recorded - 2
        gpu.dog.check()
    assert gpu.events == 4


def test_a_store_that_hangs_delays_the_report_only_once(gpu, monkeypatch):
    monkeypatch.setattr("parcomp.runtime.bulletin._PATIENCE_S", 0.05)
    issue(gpu, "a")
    gpu.dog._bulletin, thaw = Bulletin(gpu.store, "job"), threading.Event()
    gpu.dog._bulletin._store = mock.Mock(check=lambda *_: thaw.wait() and False)
    report = gpu.dog.fail("it is over.")
    thaw.set()
    gpu.dog._bulletin.close()
    assert "rank 0: in the all-reduce of a, in call 1\n  The process group's store does not answer" in report


def test_a_thousand_ranks_are_reported_in_a_few_lines():
    places = {
        rank: Place("in a gather", f"node{rank // 8}", turn=3) for rank in range(1024) if rank // 8 != 5
    }
    places[77] = Place("in its loader", "node9")
    assert table(places, 1024, own=0).splitlines() == [
        "  rank 77 on node9: in its loader",
        "  ranks 40-47: no answer: dead, frozen or cut off",
        "  ranks 0-39, 48-76, 78-1023: in a gather",
    ]
    scattered = table({rank: Place(f"at line {rank}") for rank in range(1024)}, 1024, own=900).splitlines()
    assert len(scattered) == 14 and scattered[-2:] == [
        "  rank 900: at line 900",
        "  and 1011 more, in other places",
    ]


COMPILE = """
import types, torch, triton
from triton.backends.compiler import GPUTarget
from parcomp.kernels.hold import hold_kernel
driver = types.SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
driver.get_current_target = lambda: GPUTarget("cuda", 80, 32)
triton.runtime.driver.set_active(driver)
print(hold_kernel.warmup(torch.zeros(2, dtype=torch.int64), grid=(1,), num_warps=1).asm["ptx"])
"""


@pytest.mark.slow
def test_the_compiler_keeps_the_loop_that_holds_a_stream():
    pytest.importorskip("triton")
    ptx = subprocess.check_output(
        [sys.executable, "-c", COMPILE], cwd=ROOT, env=clean_environment(), text=True
    )
    assert ptx.count("ld.volatile") == 2 and " bra " in ptx
