"""The file that a command's -o names."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from parcomp.atomic import write_whole
from parcomp.errors import ParcompError


def check_output(path: str, inputs: Collection[object], suffixes: Collection[str] = ()) -> None:
    """Refuses what it can before the work. `inputs` may name files that must not be written over."""
    file = Path(path)
    if os.path.isdir(file):
        raise ParcompError(f"-o {path!r} is a folder. Name a file.")
    if suffixes and file.suffix.lower() not in suffixes:
        raise ParcompError(f"-o {path}: the name must end in one of {', '.join(suffixes)}.")
    if not os.path.isdir(file.parent):
        raise ParcompError(f"-o {path} cannot be written: there is no folder {file.parent}.")
    if os.path.exists(file) and not os.access(file, os.W_OK):
        raise ParcompError(f"-o {path} cannot be written: it is read-only.")
    if os.path.isfile(file) or not os.path.exists(file):  # A device or a pipe needs no draft beside it.
        with _writing(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(file))).close()
    given = (x for x in inputs if isinstance(x, str | os.PathLike))
    files = (os.path.join(x, "config.json") if os.path.isdir(x) else x for x in given)
    if os.path.exists(file) and any(os.path.exists(x) and os.path.samefile(x, file) for x in files):
        raise ParcompError(f"-o {path} would write over one of the command's inputs. Name another file.")


def write_output(path: str, text: str) -> None:
    with _writing(path):
        write_whole(path, text)


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ParcompError(f"-o {path} cannot be written: {error.strerror}.") from None
