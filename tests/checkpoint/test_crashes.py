"""kill -9 at any moment of a save leaves whole checkpoints."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.checkpoint import files
from parcomp.checkpoint.export import export
from parcomp.checkpoint.index import Index
from tests.checkpoint import runs
from tests.ranks import ROOT, RankError, Ranks, clean_environment, on_ranks


def killed_at(moment, save):
    """Runs `save` in a child, which is killed before its nth change to the disk. False if it finished."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    count = itertools.count()

    def lethal(call):
        return lambda *a, **k: (
            os.kill(os.getpid(), signal.SIGKILL) if next(count) == moment else call(*a, **k)
        )

    try:
        for name in "mkdir", "fsync", "rename", "replace", "unlink", "rmdir":
            setattr(os, name, lethal(getattr(os, name)))
        save()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("name", ["step-1", "step-2"], ids=["overwriting", "new"])
@on_ranks(1)
def test_every_moment_of_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path, name):
    old, new, run = runs.small(seed=1), runs.small(seed=2), tmp_path / "run"
    parcomp.save(tmp_path / "before" / "step-1", old)
    seen = []
    for moment in itertools.count():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(tmp_path / "before", run)
        if not killed_at(moment, lambda: parcomp.save(run / name, new, keep=1)):
            break
        for path in *run.glob("step-*"), parcomp.latest(run):  # Whatever has a checkpoint's name is one.
            parcomp.load(path, state := runs.small(seed=3))
            runs.assert_same(runs.contents(state), runs.contents({1: old, 2: new}[state["step"]]))
        seen.append(state["step"])
        parcomp.save(run / name, new, keep=1)
        assert runs.names(run) == [name] and len(runs.names(run / name)) == 2
    assert seen == sorted(seen) and seen.count(1) > 5 and seen.count(2) > 3


@pytest.mark.parametrize("exists", [False, True])
def test_everything_is_synced_before_the_rename_that_shows_it(tmp_path, exists):
    path, events = tmp_path / "step-1", []
    if exists:
        parcomp.save(path, {})
    with mock.patch(
        "os.fsync", lambda fd: events.append((os.fstat(fd).st_ino, parcomp.latest(tmp_path) and step()))
    ):

        def step():
            return "step" in parcomp.checkpoint.index.Index(path).entries

        parcomp.save(path, {"step": 1})
    before = {inode for inode, is_shown in events if not is_shown}
    assert before >= {x.stat().st_ino for x in (path, *path.rglob("*"))}
    assert ((path if exists else tmp_path).stat().st_ino, True) in events


@on_ranks(1)
def test_a_write_that_the_system_cuts_short_keeps_the_old_checkpoint(tmp_path):
    parcomp.save(tmp_path, old := runs.small(seed=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(parcomp.CheckpointError, match=r"cannot write .*File too large"):
            parcomp.save(tmp_path, runs.small(seed=2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    runs.holds(tmp_path, runs.contents(old))
    assert len(runs.names(tmp_path)) == 2


def die_in_the_second_save(path):
    parcomp.save(path, state := runs.small({}))
    runs.made_up_step(state)
    if dist.get_rank() == 1:
        files.as_bytes = lambda tensor: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(parcomp.CheckpointError, match="rank 1 made no progress"):
        parcomp.save(path, state, timeout=5)
    (path / "survivor raised").touch()


@pytest.mark.slow
def test_a_rank_that_is_killed_in_a_save_does_not_hang_the_others(tmp_path):
    with Ranks(grace=60) as pool, pytest.raises(RankError, match="rank 1 died with exit code -9"):
        pool.run(2, die_in_the_second_save, tmp_path)
    assert (tmp_path / "survivor raised").exists()
    runs.holds(tmp_path, runs.contents(runs.small()))


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "code"), [("time.sleep(0.3)", 0), ("os.close(-1)", 1)])
def test_a_program_ends_only_after_its_background_save_and_fails_with_it(tmp_path, sync, code):
    script = f"import os, sys, time, parcomp; os.fsync = lambda fd: {sync}\n"
    script += "parcomp.save(sys.argv[1], {'step': 1}, background=True)"
    command = [sys.executable, "-c", script, tmp_path / "step-1"]
    run = subprocess.run(command, env=clean_environment(), cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == code, run.stderr
    assert ("background save of" in run.stderr) == bool(code) and (code or not run.stderr)
    assert parcomp.latest(tmp_path) == (None if code else tmp_path / "step-1")


def test_no_sync_has_so_much_to_write_that_waiting_ranks_would_give_up(tmp_path):
    written, sync = {}, os.fsync

    def watched(descriptor):
        status = os.fstat(descriptor)
        written.setdefault(status.st_ino, [0]).append(status.st_size)
        sync(descriptor)

    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(40)))
    with mock.patch("parcomp.atomic.SYNC_BYTES", 10_000), mock.patch("os.fsync", watched):
        parcomp.save(tmp_path / "saved", {"model": model})
        export(Index(tmp_path / "saved"), "model", tmp_path / "out")
    for file in (*tmp_path.glob("saved/*/rank-*"), tmp_path / "out" / "model.safetensors"):
        sizes = written[file.stat().st_ino]
        assert sizes[-1] == file.stat().st_size and max(b - a for a, b in itertools.pairwise(sizes)) < 20_000
