"""The one save that may be writing while training goes on. Its failure always reaches someone."""

import atexit
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from parcomp.errors import CheckpointError

_pending: list["PendingSave"] = []


class PendingSave:
    """What `save(..., background=True)` returns. Neither method is collective."""

    def __init__(self, path: Path, write: Callable[[], None]) -> None:
        self.path = path
        self._failure: str | None = None
        self._owner = os.getpid()
        # Not a daemon, so the interpreter waits for it at exit.
        self._thread = threading.Thread(target=self._run, args=(write,), name="parcomp-save", daemon=False)
        self._thread.start()
        _pending.append(self)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Returns when the checkpoint is complete on disk, or raises CheckpointError."""
        self._thread.join()
        if self in _pending:
            _pending.remove(self)
        if self._failure:
            raise CheckpointError(self._failure)

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            # Only the text is kept, since a traceback would keep the snapshot alive.
            self._failure = f"the background save of {self.path} failed: {error}"
            with contextlib.suppress(OSError):
                print(f"parcomp: {self._failure}", file=sys.stderr, flush=True)
        if self._failure:
            gc.collect()  # The traceback's frames are in a cycle, and a retry needs the memory.


def let_finish() -> None:
    for pending in _pending:
        pending._thread.join()


def raise_unseen_failure() -> None:
    for pending in list(_pending):
        pending.wait()


@atexit.register
def _fail_at_exit() -> None:
    """A job whose last checkpoint is missing must not end as a success."""
    if any(pending._failure and pending._owner == os.getpid() for pending in _pending):
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):  # The log may be on the disk that is full.
                stream.flush()
        os._exit(1)
