"""Prints text that may come from a model or a file, so that it stays text."""

import json
import sys
from typing import Any

from rich.console import Console
from rich.text import Text


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    # An escape sequence in a name could rewrite the verdict on the screen.
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    Console(stderr=stderr, soft_wrap=True).print(Text(shown, style))


def say_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
