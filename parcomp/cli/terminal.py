"""What a command prints. Text that may come from a model or a file stays text."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from parcomp.printable import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_VERDICTS = {"Fits": "bold green", "Does not fit": "bold red", "No plan fits": "bold red"}
_STDOUT, _STDERR = 1, 2


def say(*lines: str, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text("\n".join(map(printable, lines)), style))


def say_page(page: str) -> None:
    """Headings are bold, and verdicts coloured."""
    for line in page.splitlines():
        colour = next((style for start, style in _VERDICTS.items() if line.startswith(start)), "bold")
        say(line, style="" if line.startswith(" ") else colour)


def say_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps stdout for the command's result. A model may print, and so does HiGHS, from C."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(kept, _STDOUT)
        os.close(kept)
