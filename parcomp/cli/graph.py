"""`parcomp graph`: draws a model under a plan."""

from pathlib import Path
from typing import Annotated

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.models import ModelArgument
from parcomp.cli.studies import check_early, quietly, study_model
from parcomp.cli.terminal import say, say_json
from parcomp.plan import Plan

_OUTPUT = typer.Option(
    "--output", "-o", metavar="FILE", help="A page (.html), a Perfetto trace (.json) or a graph (.dot)."
)


def graph(
    model: ModelArgument,
    plan: Plan,
    output: Annotated[Path, _OUTPUT],
    as_json: Annotated[bool, typer.Option("--json", help="Print what was written as JSON.")] = False,
) -> None:
    """Draw the graph after each pass, the streams and memory over time, and the generated code."""
    check_early(plan)

    from parcomp import pictures
    from parcomp.codegen.module import emit
    from parcomp.cost.price import price

    kind, stages = pictures.check_path(output), pictures.Stages()
    with quietly():
        inquiry = study_model(model, plan)
        outcome = inquiry.outcome
        # Only the page shows the passes, which have to run again to be seen.
        schedule = inquiry.study.schedule(outcome, stages if kind == "html" else None)
        source = inquiry.code() if outcome.pipelined else emit(schedule, inquiry.title, "cuda")
    for note in inquiry.notes:
        say(note, "dim", stderr=True)
    estimate = outcome.estimate if outcome.pipelined else price(schedule, outcome.job)
    pictures.write(output, stages, estimate, source, model)
    if as_json:
        figures = {"step_s": estimate.timeline.step_s, "peak_bytes": estimate.memory.peak}
        found = {"fits": outcome.fits, **figures, "plan": outcome.plan.to_dict(), "notes": inquiry.notes}
        say_json({"file": str(output), "format": kind, **found})
    else:
        say(f"Wrote {output}.")
    if not outcome.fits:
        stop(
            FAILED, f"the plan does not fit. {outcome.placed.shortfall()} `parcomp explain` says what would."
        )
