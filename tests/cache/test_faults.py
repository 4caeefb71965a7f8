"""Whatever has become of the cache, a plan is priced the same and a model trains the same."""

import contextlib
import errno
import os
import random
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import parcomp
from parcomp.cache.folder import Folder
from tests.training.watching import traces


def used():
    """What a run gets, which reads and writes every kind of file, and whether it had to trace."""
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with traces() as capture:
        report = parcomp.explain(model, parcomp.Plan(precision="fp32"), example=(x,))
        parcomp.compile(model, parcomp.Plan(precision="fp32"))(x).sum().backward()
    return (report.to_dict(), model.generated_code, parcomp.full(model.weight.grad).tolist()), capture.called


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[random.Random(0).randrange(len(data))] ^= 1
    path.write_bytes(data)


def replaced_by(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "a bit": flip_a_bit,
    "enormous": lambda path: os.truncate(path, 2**38),
    "a folder": replaced_by(os.mkdir),
    "a pipe": replaced_by(os.mkfifo),
    "a loop": replaced_by(lambda path: path.symlink_to(path)),
}


@contextlib.contextmanager
def unwritable(code):
    refuse = mock.Mock(side_effect=OSError(code, os.strerror(code)))
    with mock.patch("tempfile.mkstemp", refuse), mock.patch.multiple(os, unlink=refuse, utime=refuse):
        yield


def test_damage_to_every_file_costs_only_a_trace(folder, tmp_path):
    wanted, _ = used()
    assert {path.parent.name for path in files(folder)} == {"traces", "choices", "code"}
    sound = folder.rename(tmp_path / "sound")
    for name, damage in DAMAGE.items():
        for path in files(shutil.copytree(sound, folder)):
            damage(path)
        assert used() == (wanted, True), name
        shutil.rmtree(folder)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_serves_what_is_sound_and_nothing_else(folder, code):
    with unwritable(code):
        wanted, _ = used()
    assert not files(folder) and used() == (wanted, True)
    with unwritable(code):
        assert used() == (wanted, False)
        for path in files(folder):
            flip_a_bit(path)
        assert used() == (wanted, True)


def test_a_relative_folder_is_off_once_the_working_directory_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("PARCOMP_CACHE_DIR", "cache")
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert Folder.chosen() is None
