"""`parcomp code`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.models import ModelArgument
from parcomp.cli.outputs import check_output
from parcomp.cli.studies import quietly, study_model
from parcomp.cli.terminal import JsonFlag, say, say_json
from parcomp.errors import ParcompError
from parcomp.plan import Plan


def code(
    model: ModelArgument,
    plan: Plan,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the module to this file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the generated module that rank 0 would run."""
    if output is not None:
        check_output(output, (model, plan.cluster))
    with quietly():
        inquiry = study_model(model, plan)
        outcome, source = inquiry.outcome, inquiry.code()
    for note in inquiry.notes:
        say(note, "dim", stderr=True)
    if output is not None:
        try:
            Path(output).write_text(source, encoding="utf-8")
        except OSError as error:
            raise ParcompError(f"-o {output} cannot be written: {error.strerror}.") from None
    if as_json:
        say_json(
            {"plan": outcome.plan.to_dict(), "fits": outcome.fits, "code": source, "notes": inquiry.notes}
        )
    elif output is None:
        sys.stdout.write(source)
    if not outcome.fits:
        stop(
            FAILED,
            f"the plan does not fit, and this is the code that comes nearest. {outcome.placed.shortfall()} "
            "`parcomp explain` says what would.",
        )
