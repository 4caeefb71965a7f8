"""Writes files so that they survive a crash."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# The page cache can hold hundreds of GB, and ranks that wait through one sync of all that would time out.
SYNC_BYTES = 2**30


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """A reader sees the old file or the whole new one, however many write it at once.

    A link is written through, and a file that is replaced keeps its mode. A device is never replaced.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(text.encode())
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with new_file(draft) as append:
            append(text.encode())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[Callable[[bytes | memoryview], int]]:
    """Yields a function that appends bytes and returns where they start. In the end all is on the disk."""
    with path.open("xb") as file:
        synced = 0

        def sync() -> None:
            nonlocal synced
            file.flush()
            os.fsync(file.fileno())
            synced = file.tell()

        def append(data: bytes | memoryview) -> int:
            if (start := file.tell()) - synced >= SYNC_BYTES:
                sync()
            file.write(data)
            return start

        yield append
        sync()


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder survive a power cut, on the file systems that need and allow it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS, errno.EACCES):
            raise
