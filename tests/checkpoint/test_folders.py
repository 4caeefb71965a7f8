"""Which checkpoint is the latest, and which ones `keep` deletes."""

import errno
import os
import shutil
from unittest import mock

import pytest

import parcomp
from parcomp import CheckpointError
from parcomp.checkpoint.folders import Draft
from parcomp.checkpoint.manifest import MANIFEST
from tests.checkpoint.runs import names


def save(folder, *steps, **options):
    for step in steps:
        parcomp.save(folder / (f"step-{step}" if isinstance(step, int) else step), {"step": step}, **options)


def truncate(path):
    os.truncate(next(path.glob("*/rank-*")), 100)


def test_latest_is_the_last_saved_whatever_names_clocks_and_copies_say(tmp_path):
    run = tmp_path / "run"
    assert parcomp.latest(run) is None and parcomp.latest(tmp_path) is None
    save(run, 9, 10)
    assert parcomp.latest(run) == run / "step-10"
    with mock.patch("time.time_ns", return_value=1):
        save(run, 5)
    (run / "zzz").symlink_to("step-5")
    (run / "step-99").mkdir()
    os.utime(run / "step-9" / MANIFEST, (2**32, 2**32))
    shutil.copytree(run, tmp_path / "copy", symlinks=True)
    assert parcomp.latest(str(tmp_path / "copy")) == tmp_path / "copy" / "step-5"


def test_latest_passes_over_a_broken_checkpoint_aloud_and_never_to_nothing(tmp_path):
    save(tmp_path, 1, 2)
    truncate(tmp_path / "step-2")
    with pytest.warns(UserWarning, match=r"passes over another.*step-2"):
        assert parcomp.latest(tmp_path) == tmp_path / "step-1"
    with pytest.raises(CheckpointError, match="is itself a checkpoint"):
        parcomp.latest(tmp_path / "step-1")
    (tmp_path / "step-1" / MANIFEST).write_text("{")
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* is whole"):
        parcomp.latest(tmp_path)


def test_keep_deletes_only_checkpoints_of_its_own_series(tmp_path):
    run = tmp_path / "run"
    save(run, "best", "other-1", "v1-step-1", 1, 2)
    save(tmp_path, "elsewhere")
    (run / "step-0").symlink_to(tmp_path / "elsewhere")
    (run / "step-3").mkdir()
    (run / "step-3" / "notes").write_text("mine")
    (run / "step-4").write_text("mine")
    (run / "step-2" / "scores.json").write_text("mine")
    save(run, 5, 6, 7, keep=2)
    kept = ["best", "other-1", "step-0", "step-2", "step-3", "step-4", "step-6", "step-7", "v1-step-1"]
    assert names(run) == kept
    assert (names(run / "step-2"), names(run / "step-3")) == (["scores.json"], ["notes"])
    parcomp.load(run / "step-0", {"step": None})


def test_keep_does_not_count_a_broken_checkpoint(tmp_path):
    save(tmp_path, 1, 2)
    truncate(tmp_path / "step-2")
    save(tmp_path, 3, keep=2)
    assert "step-1" in names(tmp_path)


def test_a_save_leaves_other_files_and_living_saves_alone(tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1" / "index.json").write_text("mine")
    others = [Draft(tmp_path / "step-1"), Draft(tmp_path / "step-2")]
    save(tmp_path, 1, 1, keep=1)
    assert all(draft.data.exists() for draft in others)
    assert (tmp_path / "step-1" / "index.json").read_text() == "mine"
    for draft in others:
        draft.close()
    assert names(tmp_path) == ["step-1"] and len(names(tmp_path / "step-1")) == 3


def test_the_program_may_make_the_folder_while_a_save_is_writing(tmp_path):
    def make(descriptor):
        (tmp_path / "step-1").mkdir(exist_ok=True)
        (tmp_path / "step-1" / "notes").touch()

    with mock.patch("os.fsync", make):
        save(tmp_path, 1)
    assert parcomp.latest(tmp_path) == tmp_path / "step-1" and names(tmp_path) == ["step-1"]
    assert "notes" in names(tmp_path / "step-1")


def test_a_disk_with_room_for_one_folder_is_left_as_it_was(tmp_path):
    def mkdir(path, mode, make=os.mkdir):
        if names(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        make(path, mode)

    with mock.patch("os.mkdir", mkdir), pytest.raises(CheckpointError, match="No space left"):
        save(tmp_path, 1)
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("file", {}, "is a file"),
        ("file/step-1", {}, "cannot write .*Not a directory"),
        ("s3://bucket/step-1", {}, "is a URL"),
        (None, {}, "the path is None"),
        ("", {}, "the path is ''"),
        ("step-1", {"keep": 0}, "keep is 0"),
        ("step-1", {"keep": True}, "keep is True"),
        ("last", {"keep": 2}, "keep needs numbered names"),
        ("step-1", {"timeout": -1}, "timeout is -1"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CheckpointError, match=message):
        parcomp.save(path, {"step": 1}, **options)
    assert names(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "mine"
