"""`parcomp explain`."""

import typer

from parcomp.cli.exits import FAILED
from parcomp.cli.models import ModelArgument, TrustFlag
from parcomp.cli.studies import study_model
from parcomp.cli.terminal import JsonFlag, quietly, say_json, say_page
from parcomp.plan import Plan


def explain(model: ModelArgument, plan: Plan, trust: TrustFlag = False, as_json: JsonFlag = False) -> None:
    """Say whether a plan fits, how fast it would be, why, and what to try next."""
    with quietly():
        inquiry = study_model(model, plan, trust)

        from parcomp.report.build import report_on

        report = report_on(inquiry, inquiry.outcome)
    if as_json:
        say_json(report.to_dict())
    else:
        say_page(str(report))
    if not report.fits:
        raise typer.Exit(FAILED)
