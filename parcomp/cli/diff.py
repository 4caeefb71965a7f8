"""`parcomp diff`."""

import difflib
from typing import Annotated

import typer

from parcomp.cli.exits import FAILED
from parcomp.cli.models import ModelArgument, TrustFlag
from parcomp.cli.plan_flags import Flags, load_plan
from parcomp.cli.studies import study_plans
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json, say_page
from parcomp.errors import ParcompError

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def diff(
    model: ModelArgument,
    flags: Flags,
    first: Annotated[str, typer.Argument(metavar="PLAN_A", help="A plan file.", show_default=False)],
    second: Annotated[
        str | None,
        typer.Argument(
            metavar="PLAN_B", help="Another. Without it, PLAN_A as the flags change it.", show_default=False
        ),
    ] = None,
    with_code: Annotated[bool, typer.Option("--code", help="Add a diff of the generated code.")] = False,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare two plans: fields, figures, collectives and placements. Flags apply to both files."""
    if second is not None:
        plans, names = [flags.over(first), flags.over(second)], (first, second)
    elif flags.values:
        plan = load_plan(first)
        plans, names = [plan, flags.onto(plan)], (first, f"{first} with the flags")
    else:
        raise ParcompError(f"there is nothing to compare {first} with. Add PLAN_B, or a flag such as --tp 2.")
    with quietly():
        inquiries = study_plans(model, plans, trust)

        from parcomp.report.build import report_on
        from parcomp.report.comparison import Comparison

        found = Comparison(*(report_on(x, x.outcome, with_advice=False) for x in inquiries))
        old, new = (x.code().splitlines(keepends=True) if with_code else [] for x in inquiries)
    changes = list(difflib.unified_diff(old, new, "A", "B"))
    if as_json:
        say_json(found.to_dict() | {"code": "".join(changes) if with_code else None})
    else:
        say_page(found.text(names))
        if with_code:
            say_page("\nGenerated code" if changes else "\nThe generated code is the same.")
        for line in changes:
            say(line.rstrip("\n"), style=_COLOURS.get(line[0], ""))
    if not (found.a.fits and found.b.fits):
        raise typer.Exit(FAILED)
