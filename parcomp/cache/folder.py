"""The cache's files. Many processes may read, write and evict at once, with no lock, and none can fail."""

import contextlib
import hashlib
import json
import logging
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger("parcomp.cache")

VARIABLE, OFF = "PARCOMP_CACHE_DIR", "off"

# The folder may hold other files too, and eviction leaves them alone.
_OWN = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16}\.entry|\.py)(\.\w+\.tmp)?")
_KINDS = ("traces", "choices", "code")
# Each entry of a key that is tried costs a check of all that it depends on.
_MOST_TRIED = 16


class Uncacheable(Exception):
    """Something cannot be told apart from what it might become, or cannot be written down."""


@dataclass(frozen=True)
class Folder:
    root: Path
    limit: int = 2**30  # bytes

    @classmethod
    def chosen(cls) -> "Folder | None":
        """The folder that the environment names, or the user's own. None if the cache is off."""
        named = os.environ.get(VARIABLE, "")
        if named.lower() == OFF:
            return None
        base = os.environ.get("XDG_CACHE_HOME", "")
        default = os.path.join(base if os.path.isabs(base) else "~/.cache", "parcomp")
        path = os.path.expanduser(named or default)
        try:
            return None if path.startswith("~") else cls(Path(path).absolute())
        except OSError:  # The working directory is gone.
            return None

    def entries(self, kind: str, key: str) -> Iterator[tuple[Path, Any]]:
        """The intact entries of a key, the latest used first."""
        found = [
            (-status.st_mtime, path) for path, status in self._files(kind, key) if path.suffix == ".entry"
        ]
        for _, path in sorted(found)[:_MOST_TRIED]:
            if (data := _read(path, self.limit)) is None:
                continue
            if data[:32] == _checksum(key, data[32:]):
                yield path, json.loads(zlib.decompress(data[32:]))
            else:
                log.info("%s is damaged", path)
                _remove(path)

    def add(self, kind: str, key: str, entry: Any) -> Path:
        """Equal entries get one name, so ranks that trace alike leave one file."""
        body = zlib.compress(json.dumps(entry, separators=(",", ":")).encode(), 1)
        checksum = _checksum(key, body)
        path = self.root / kind / f"{key}-{checksum.hex()[:16]}.entry"
        self._write(path, checksum + body)
        return path

    def show(self, source: str) -> Path | None:
        """A file that holds this code, for people and their tools. It is never run."""
        data = source.encode()
        path = self.root / "code" / f"{hashlib.sha256(data).hexdigest()[:32]}.py"
        if _read(path, len(data)) != data:
            return path if self._write(path, data) else None
        self.mark_used(path)
        return path

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    def _write(self, path: Path, data: bytes) -> bool:
        if len(data) > self.limit:
            return False
        draft = None
        try:
            for folder in (self.root, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(prefix=path.name + ".", suffix=".tmp", dir=path.parent)
            with open(handle, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        except OSError as error:
            log.info("cannot write %s: %s", path, error)
            if draft:
                _remove(Path(draft))
            return False
        self._evict()
        return True

    def _evict(self) -> None:
        """The least recently used go first, and with them the drafts of writers that were killed."""
        files = [found for kind in _KINDS for found in self._files(kind)]
        total = 0
        for path, status in sorted(files, key=lambda found: -found[1].st_mtime):
            total += status.st_size
            if total > self.limit:
                _remove(path)

    def _files(self, kind: str, prefix: str = "") -> Iterator[tuple[Path, os.stat_result]]:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.root / kind):
                if name.startswith(prefix) and _OWN.fullmatch(name):
                    with contextlib.suppress(OSError):
                        yield (path := self.root / kind / name), path.stat()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _read(path: Path, most_bytes: int) -> bytes | None:
    """An entry decides what a model computes, so one that another user could have written is passed over."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            is_own = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            is_plausible = stat.S_ISREG(status.st_mode) and status.st_size <= most_bytes
            return file.read() if is_own and is_plausible else None
    except OSError:
        return None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
