"""The cache's files are never trusted when damaged, and never stop a run."""

import os
import stat
import threading
from pathlib import Path

import pytest
from torch import nn

from parcomp.cache.folder import Folder
from tests.cache.tracing import traced

KEY, OTHER = "a" * 32, "b" * 32


def contents(folder, key=KEY):
    return [entry for _, entry in folder.entries("traces", key)]


def test_the_folder_is_the_named_one_or_the_users(monkeypatch, tmp_path):
    assert Folder.chosen().root == tmp_path / "cache"
    monkeypatch.setenv("PARCOMP_CACHE_DIR", "off")
    assert Folder.chosen() is None
    monkeypatch.delenv("PARCOMP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Folder.chosen().root == tmp_path / "parcomp"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Folder.chosen().root == Path.home() / ".cache" / "parcomp"


def test_files_are_private(folder):
    Folder(folder).add("traces", KEY, [1])
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, *sorted(folder.rglob("*")))] == [
        0o700,
        0o700,
        0o600,
    ]


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:99] + b"text" + path.read_bytes()[103:]),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(damage, folder):
    first = traced(nn.Linear(4, 4))
    (path,) = folder.rglob("*.entry")
    DAMAGE[damage](path)
    second, third = traced(nn.Linear(4, 4)), traced(nn.Linear(4, 4))
    assert (second.hit, third.hit) == (False, True) and first.text == second.text == third.text


def test_an_entry_under_another_key_is_not_read(folder):
    Folder(folder).add("traces", KEY, [1])
    (path,) = folder.rglob("*.entry")
    path.rename(path.with_name(path.name.replace(KEY, OTHER)))
    assert contents(Folder(folder), OTHER) == []


def test_an_intact_entry_that_makes_no_sense_is_a_miss(folder):
    first = traced(nn.Linear(4, 4))
    (path,) = folder.rglob("*.entry")
    path.unlink()
    Folder(folder).add("traces", path.name[:32], {"dependencies": 1})
    second = traced(nn.Linear(4, 4))
    assert not second.hit and second.text == first.text


def test_a_folder_that_cannot_be_made_stops_nothing(folder):
    folder.write_text("a file")
    assert not traced(nn.Linear(4, 4)).hit and Folder(folder).show("pass") is None
    assert folder.read_text() == "a file"


def test_a_full_disk_leaves_no_file(folder, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert not traced(nn.Linear(4, 4)).hit
    assert list((folder / "traces").iterdir()) == []


def test_the_least_recently_used_are_evicted_and_other_files_stay(folder):
    cache = Folder(folder, limit=100)
    (folder / "traces").mkdir(parents=True)
    (notes := folder / "traces" / "notes.txt").write_text("x" * 1000)
    for number in (1, 2):
        cache.add("traces", KEY, [number])
    paths = {entry[0]: path for path, entry in cache.entries("traces", KEY)}
    for number, path in paths.items():
        os.utime(path, (number, number))
    cache.mark_used(paths[1])
    cache.add("traces", KEY, [3])
    assert sorted(contents(cache)) == [[1], [3]] and notes.exists()


def test_many_writers_and_evictions_never_show_part_of_an_entry(folder, caplog):
    entries = [[os.urandom(20_000).hex()] for _ in range(4)]
    cache, seen = Folder(folder, limit=80_000), []

    def work(rank):
        for turn in range(10):
            cache.add("traces", KEY, entries[(rank + turn) % 4])
            seen.extend(contents(cache))

    threads = [threading.Thread(target=work, args=(rank,)) for rank in range(8)]
    with caplog.at_level("INFO", "parcomp.cache"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert seen and all(entry in entries for entry in seen) and "damaged" not in caplog.text
    assert sum(path.stat().st_size for path in folder.rglob("*.entry")) <= 80_000
