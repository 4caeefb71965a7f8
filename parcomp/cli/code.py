"""`parcomp code`."""

import sys
from typing import Annotated

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.models import ModelArgument, TrustFlag
from parcomp.cli.outputs import check_output, write_output
from parcomp.cli.plan_flags import Flags, PlanFile
from parcomp.cli.studies import study_model
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json


def code(
    model: ModelArgument,
    flags: Flags,
    plan_file: PlanFile = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the module to this file.")
    ] = None,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the generated module that rank 0 would run."""
    plan = flags.over(plan_file)
    if output is not None:
        check_output(output, (model, plan_file, plan.cluster))
    with quietly():
        inquiry = study_model(model, plan, trust)
        outcome, source = inquiry.outcome, inquiry.code()
    for note in inquiry.notes:
        say(note, style="dim", stderr=True)
    if output is not None:
        write_output(output, source)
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
