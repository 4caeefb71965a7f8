"""`parcomp graph`: draws a model under a plan."""

from typing import Annotated

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.models import ModelArgument, TrustFlag
from parcomp.cli.outputs import check_output
from parcomp.cli.plan_flags import Flags, PlanFile
from parcomp.cli.studies import study_model
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json

_SUFFIXES = (".html", ".json", ".dot")
_OUTPUT = typer.Option(
    "--output", "-o", metavar="FILE", help="A page (.html), a Perfetto trace (.json) or a graph (.dot)."
)


def graph(
    model: ModelArgument,
    flags: Flags,
    output: Annotated[str, _OUTPUT],
    plan_file: PlanFile = None,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw the graph after each pass, the streams and memory over time, and the generated code."""
    plan = flags.over(plan_file)
    check_output(output, (model, plan_file, plan.cluster), _SUFFIXES)
    with quietly():
        inquiry = study_model(model, plan, trust)

        from parcomp import pictures

        kind, stages = pictures.format_of(output), pictures.Stages()
        outcome = inquiry.outcome
        # Only the page shows the passes, which have to run again to be seen.
        estimate, source = inquiry.study.finished(outcome, inquiry.title, stages if kind == "html" else None)
    for note in inquiry.notes:
        say(note, style="dim", stderr=True)
    pictures.write(output, stages, estimate, source, model)
    if as_json:
        figures = {"step_s": estimate.timeline.step_s, "peak_bytes": estimate.memory.peak}
        found = {"fits": outcome.fits, **figures, "plan": outcome.plan.to_dict(), "notes": inquiry.notes}
        say_json({"file": output, "format": kind, **found})
    else:
        say(f"Wrote {output}.")
    if not outcome.fits:
        stop(
            FAILED, f"the plan does not fit. {outcome.placed.shortfall()} `parcomp explain` says what would."
        )
