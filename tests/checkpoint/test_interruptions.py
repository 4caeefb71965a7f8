"""A job that is killed, or whose disk fills, at any call into the file system, leaves whole checkpoints."""

import contextlib
import errno
import io
import itertools
import os
import random
import shutil
import signal
import sys
import threading
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import parcomp
from tests.checkpoint import runs
from tests.pretrained.test_export import loaded
from tests.ranks import on_ranks

KILLS, LAST = 50, 5
NEED_ROOM = ("mkdir", "write", "flush", "fsync", "rename", "replace", "link")
CALLS = {*NEED_ROOM, "open", "unlink", "rmdir"}


def advance(state):
    """Changes every tensor exactly, so that a version is the same under any plan."""
    with torch.no_grad():
        for parameter in state["model"].parameters():
            parameter.mul_(2)
            for moment in state["optimizer"].state.get(parameter, {}).values():
                moment.mul_(2)
    state["step"] += 1


def versions():
    state, found = runs.small(seed=1), {}
    for version in range(1, LAST + 1):
        found[version] = {k: x.clone() if torch.is_tensor(x) else x for k, x in runs.contents(state).items()}
        advance(state)
    return found


def start(folder):
    """Leaves version 1 as a checkpoint and as an export."""
    parcomp.save(folder / "run/step-1", state := runs.small(seed=1))
    model = parcomp.compile(state["model"], parcomp.Plan(precision="fp32"))
    model.save_pretrained(folder / "out", max_shard_size=150)


def job(state, folder, done):
    """Writes the later versions, each in another way, and tells `done` of each."""
    for write in (
        lambda: parcomp.save(folder / "run/step-2", state, keep=1),
        lambda: parcomp.save(folder / "run/step-2", state),
        lambda: parcomp.save(folder / "run/step-3", state, keep=1, background=True).wait(),
        lambda: state["model"].save_pretrained(folder / "out", max_shard_size=150),
    ):
        advance(state)
        write()
        done(state["step"])


def survivor(folder, done, wanted):
    """The version that was written last. It is that of the last call that returned, or of the next."""
    for path in *folder.glob("run/step-*"), parcomp.latest(folder / "run"):
        parcomp.load(path, state := runs.small(seed=99, stepped=False))
        runs.assert_same(runs.contents(state), wanted[state["step"]])
    exported = loaded(folder / "out")
    is_new = not torch.equal(exported["0.weight"], wanted[1]["state.model.0.weight"])
    weights = wanted[LAST if is_new else 1].items()
    runs.assert_same(exported, {k[12:]: x for k, x in weights if k.startswith("state.model.")})
    found = LAST if is_new else state["step"]
    assert found in (done, done + 1) and state["step"] == min(found, LAST - 1)
    return found


@contextlib.contextmanager
def before_file_calls(act):
    """In the threads that start meanwhile too. A run of buffered writes counts as one."""
    last = None

    def hook(frame, event, function):
        nonlocal last
        if event == "c_call" and (name := function.__name__) in CALLS and not name == last == "write":
            last = name
            if isinstance(function.__self__, io.IOBase) or function.__module__ in ("posix", "io", "_io"):
                act(name)

    for module in sys, threading:
        module.setprofile(hook)
    try:
        yield
    finally:
        for module in sys, threading:
            module.setprofile(None)


def rank_of_job(rank, world, folder, moment):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=world)
    parcomp.load(folder / "run/step-1", state := runs.small({"precision": "fp32"}, stepped=False))
    calls = itertools.count()

    def count(name):
        if (rank, next(calls)) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    with open(folder / "done", "ab", buffering=0) as log, before_file_calls(count):
        job(state, folder, lambda version: rank or log.write(bytes([version])))
    (folder / f"calls-{rank}").write_text(str(next(calls)))
    dist.barrier()


def run_job(world, folder, moment):
    """In forks of this warm process. Once a rank is killed the others are, as by a launcher."""
    living = []
    for rank in range(world):
        if not (pid := os.fork()):
            try:
                rank_of_job(rank, world, folder, moment)
                os._exit(0)
            except BaseException:
                (folder / f"error-{rank}").write_text(traceback.format_exc())
            finally:
                os._exit(1)
        living.append(pid)
    victim = living.pop(moment[0] if moment else 0)
    code = os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
    for pid in living:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert not moment or code == -signal.SIGKILL, [x.read_text() for x in folder.glob("error-*")]
    return max([1, *(folder / "done").read_bytes()])


@pytest.mark.parametrize(
    "world", [2, pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
@on_ranks(1)
def test_kills_at_random_moments_lose_no_save_that_returned(tmp_path, world):
    start(tmp_path / "start")
    wanted, seen = versions(), set()
    dist.destroy_process_group()  # Its threads would not be in the forks.
    whole = shutil.copytree(tmp_path / "start", tmp_path / "whole")
    assert run_job(world, whole, None) == LAST, [x.read_text() for x in whole.glob("error-*")]
    moments = [(r, n) for r in range(world) for n in range(int((whole / f"calls-{r}").read_text()))]
    for moment in random.Random(world).sample(moments, KILLS):
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(moment))
        seen.add((moment[0], survivor(folder, run_job(world, folder, moment), wanted)))
        parcomp.save(folder / "run/step-4", {}, keep=1)
        assert runs.names(folder / "run") == ["step-4"]
    assert {rank for rank, _ in seen} == set(range(world)) and {x for _, x in seen} == set(wanted)


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
@on_ranks(1)
def test_a_disk_that_fills_at_a_write_gives_an_error_and_leaves_whole_checkpoints(tmp_path, stride):
    start(tmp_path / "start")
    wanted, state, tidied = versions(), runs.small({"precision": "fp32"}, stepped=False), 0
    for moment in itertools.count(step=stride):
        folder, calls = shutil.copytree(tmp_path / "start", tmp_path / str(moment)), itertools.count()
        parcomp.load(folder / "run/step-1", state)
        done, failure = {1: files(folder)}, None

        def fill(name, calls=calls, moment=moment):
            if name in NEED_ROOM and next(calls) == moment:
                raise OSError(errno.ENOSPC, "No space left on device")

        def note(version, done=done, folder=folder):
            done[version] = files(folder)

        try:
            with warnings.catch_warnings(action="ignore"), before_file_calls(fill):
                job(state, folder, note)
        except parcomp.CheckpointError as error:
            failure = str(error)
        found = survivor(folder, max(done), wanted)
        if failure is None and next(calls) <= moment:
            break
        assert failure is None or "No space left" in failure
        tidied += found == max(done) and files(folder) == done[found]
    assert tidied * stride > moment / 2 > 25
