"""Prints text that may come from a model or a file, so that it stays text."""

import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_VERDICTS = {"Fits": "bold green", "Does not fit": "bold red", "No plan fits": "bold red"}


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    # An escape sequence in a name could rewrite the verdict on the screen.
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    Console(stderr=stderr, soft_wrap=True).print(Text(shown, style))


def say_page(page: str) -> None:
    """Headings are bold, and verdicts coloured."""
    for line in page.splitlines():
        colour = next((style for start, style in _VERDICTS.items() if line.startswith(start)), "bold")
        say(line, "" if line.startswith(" ") else colour)


def say_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
