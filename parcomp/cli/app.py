"""The list of commands, and the entry point."""

import io
import os
import signal
import sys

import typer

from parcomp.cli import checkpoint
from parcomp.cli.calibrate import calibrate
from parcomp.cli.code import code
from parcomp.cli.diff import diff
from parcomp.cli.exits import with_exit_codes
from parcomp.cli.explain import explain
from parcomp.cli.graph import graph
from parcomp.cli.plan_flags import with_flags, with_plan
from parcomp.cli.rehearse import rehearse
from parcomp.cli.search import search
from parcomp.cli.verify import verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(with_exit_codes(with_plan(explain)))
app.command()(with_exit_codes(with_flags(search)))
app.command()(with_exit_codes(with_flags(diff)))
app.command()(with_exit_codes(with_flags(code)))
app.command()(with_exit_codes(with_flags(graph)))
app.command()(with_exit_codes(with_plan(verify)))
app.command()(with_exit_codes(with_plan(rehearse)))
app.command()(with_exit_codes(calibrate))

checkpoints = typer.Typer(no_args_is_help=True, help="Look into a checkpoint, or export its model.")
checkpoints.command()(with_exit_codes(checkpoint.inspect))
checkpoints.command()(with_exit_codes(checkpoint.export))
app.add_typer(checkpoints, name="checkpoint")


@app.callback()
def parcomp() -> None:
    """A declarative parallelism compiler for unmodified PyTorch models."""


def main() -> None:
    # With the `kernels` package installed, some transformers models would run code from the hub.
    os.environ["USE_HUB_KERNELS"] = "0"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model's names need not be in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinds as Ctrl-C does, which ends the ranks and removes their files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="parcomp")
