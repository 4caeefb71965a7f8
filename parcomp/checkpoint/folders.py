"""How checkpoints appear, are replaced and go away, so that a crash at any moment leaves whole ones.

Only files with the format's own names are ever deleted, and no link is followed to them.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from parcomp.atomic import new_file, sync_folder
from parcomp.checkpoint.manifest import DATA, MANIFEST, Manifest, is_data_file, read_manifest
from parcomp.errors import CheckpointError

_HIDDEN = re.compile(r"\.(.+)\.parcomp-[0-9a-f]{32}\.partial")


class Draft:
    """Where a save writes. A new `path` appears by one rename, and in an old one a rename swaps manifests."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise CheckpointError(f"{path} is a file, and a checkpoint is a folder. Save under another name.")
        name = f"parcomp-{uuid.uuid4().hex}"
        self.path, self._may_be_live = path, False
        self.home = path if path.exists() else _hidden(path, name)
        self.data = self.home / name
        self._new_parents = [parent for parent in path.parents if not parent.exists()]
        sweep(path)  # first, since what a killed save left may be what fills the disk
        self._lock = contextlib.ExitStack()
        try:
            self.data.mkdir(parents=True)
            self._lock.enter_context(_claim(self.data))
        except OSError:
            self.close()
            raise

    def commit(self, index_sha256: str, sizes: dict[str, int]) -> None:
        earlier = [manifest.saved_ns + 1 for _, manifest in checkpoints(self.path.parent)]
        manifest = Manifest(self.data.name, max([time.time_ns(), *earlier]), index_sha256, sizes)
        manifest.check_sizes(self.home)
        with new_file(self.data / MANIFEST) as append:
            append(manifest.text().encode())
        sync_folder(self.data)
        if self.home != self.path and self.path.exists():  # The program has made it in the meantime.
            self.data = self.data.rename(self.path / self.data.name)
            self.home.rmdir()
            self.home = self.path
        sync_folder(self.home)
        self._may_be_live = self.home == self.path
        (self.data / MANIFEST).replace(self.home / MANIFEST)
        sync_folder(self.home)
        if self.home != self.path:
            self.home.rename(self.path)
            self._may_be_live = True
        for made in (self.path, *self._new_parents):
            sync_folder(made.parent)

    def close(self) -> None:
        """Takes away the files of a save that failed."""
        self._lock.close()
        if not self._may_be_live:
            with contextlib.suppress(OSError):
                _remove_data(self.data) if self.home == self.path else _remove_hidden(self.home)


def checkpoints(folder: Path) -> list[tuple[Path, Manifest]]:
    """Those in a folder whose manifests are sound, the last saved first."""
    found = []
    for path in candidates(folder):
        with contextlib.suppress(CheckpointError):
            found.append((path, read_manifest(path)))
    return sorted(found, key=lambda each: (each[1].saved_ns, not each[0].is_symlink(), each[0]), reverse=True)


def candidates(folder: Path) -> list[Path]:
    paths = (path for path in _inside(folder) if not _HIDDEN.fullmatch(path.name))
    return [path for path in paths if os.path.exists(path / MANIFEST)]


def series(name: str) -> re.Pattern[str] | None:
    """The names that differ from this one only in its last number."""
    parts = re.fullmatch(r"(.*?)[0-9]+([^0-9]*)", name, re.DOTALL)
    return re.compile(f"{re.escape(parts[1])}[0-9]+{re.escape(parts[2])}") if parts else None


def sweep(path: Path) -> None:
    """Removes what is left at `path` of replaced checkpoints, and in its series of saves that were killed."""
    alike = series(path.name) or re.compile(re.escape(path.name))
    for hidden in _inside(path.parent):
        if (match := _HIDDEN.fullmatch(hidden.name)) and alike.fullmatch(match[1]):
            with contextlib.suppress(OSError):
                _remove_hidden(hidden)
    for data in _data_folders(path):
        with contextlib.suppress(OSError, CheckpointError), _claim(data):
            if not (path / MANIFEST).exists() or read_manifest(path).data != data.name:
                _remove_data(data)


def prune(path: Path, keep: int) -> None:
    """Of the series of `path`, keeps it and the whole checkpoints that were saved last: `keep` in all."""
    alike, kept = series(path.name), 1
    for other, manifest in checkpoints(path.parent):
        if other == path or other.is_symlink() or not (alike and alike.fullmatch(other.name)):
            continue
        if kept < keep:
            with contextlib.suppress(CheckpointError):
                manifest.check_sizes(other)
                kept += 1
        elif set(other.iterdir()) <= {other / MANIFEST, *filter(_is_all_ours, _data_folders(other))}:
            _remove_hidden(other.rename(_hidden(other, manifest.data)))
        else:
            (other / MANIFEST).unlink()
            sweep(other)


def _hidden(path: Path, data: str) -> Path:
    return path.with_name(f".{path.name}.{data}.partial")


def _inside(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _data_folders(path: Path) -> list[Path]:
    return [x for x in _inside(path) if DATA.fullmatch(x.name) and x.is_dir() and not x.is_symlink()]


def _is_ours(file: Path) -> bool:
    """A save that was killed may have left its manifest among its data."""
    return is_data_file(file.name) or file.name == MANIFEST


def _is_all_ours(data: Path) -> bool:
    return all(map(_is_ours, data.iterdir()))


def _remove_data(data: Path) -> None:
    for file in data.iterdir():
        if _is_ours(file):
            file.unlink()
    data.rmdir()


def _remove_hidden(hidden: Path) -> None:
    if hidden.is_symlink():
        return
    for data in _data_folders(hidden):
        with _claim(data):
            _remove_data(data)
    (hidden / MANIFEST).unlink(missing_ok=True)
    hidden.rmdir()


@contextlib.contextmanager
def _claim(data: Path) -> Iterator[None]:
    """Raises while a living save holds the folder, on the file systems that have locks."""
    descriptor = os.open(data, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:
                raise
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked data loader may share the descriptor.
        os.close(descriptor)
