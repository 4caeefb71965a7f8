"""The exit codes, and how an error becomes one message and one of them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from parcomp.cli.terminal import say
from parcomp.errors import ParcompError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except ParcompError as error:
            stop(BAD_INPUT, str(error))
        except BrokenPipeError:  # The reader has seen enough, as `head` does. typer ends quietly.
            raise
        except OSError as error:
            stop(BAD_INPUT, f"{error.filename}: {error.strerror}." if error.filename else str(error))
        except KeyboardInterrupt:
            stop(INTERRUPTED, "interrupted.")

    return run


def stop(code: int, message: str) -> NoReturn:
    say(*f"parcomp: {message}".split("\n"), style="red", stderr=True)
    raise typer.Exit(code)
