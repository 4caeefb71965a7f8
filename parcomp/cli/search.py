"""`parcomp search`."""

from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from parcomp.cli.exits import FAILED
from parcomp.cli.models import ModelArgument, TrustFlag
from parcomp.cli.outputs import check_output
from parcomp.cli.plan_flags import Flags, PlanFile
from parcomp.cli.studies import study_model
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json, say_page
from parcomp.plan import Plan
from parcomp.plan.fields import AXES
from parcomp.plan.files import SUFFIXES, read_fields
from parcomp.plan.sagemaker import translate


def search(
    model: ModelArgument,
    flags: Flags,
    plan_file: PlanFile = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many plans to list.")] = 10,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the best plan as TOML, YAML or JSON."),
    ] = None,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank the plans that fit. tp, cp, ep, pp, batch and every auto field are searched, unless given."""
    plan = _opened(flags, plan_file)
    if output is not None:
        check_output(output, (model, plan.cluster), SUFFIXES)
    with quietly(), _Bar() as bar:
        bar.show("Tracing")
        inquiry = study_model(model, plan, trust, open_batch=True)
        ranked = inquiry.ranking(lambda done, total: bar.show("Pricing", done, total))

        from parcomp.report.build import report_on
        from parcomp.report.ranking import ranking_text

        reports = [report_on(inquiry, x, with_advice=x is ranked[0] and not x.fits) for x in ranked[:top]]
    best = reports[0]
    if output is not None and best.fits:
        best.plan.save(output)
    if as_json:
        say_json([report.to_dict() for report in reports])
    else:
        say_page(ranking_text(reports, len(ranked)))
    if output is not None:
        say(f"Wrote the best plan to {output}." if best.fits else f"{output} is not written.", stderr=True)
    if not best.fits:
        raise typer.Exit(FAILED)


def _opened(flags: Flags, path: str | None) -> Plan:
    """The cluster is named, since `compile` would otherwise plan for whatever machine it finds."""
    plan = flags.over(path)
    given = {*flags.values, *(() if path is None else translate(read_fields(path)).fields)}
    opened: dict[str, Any] = {name: "auto" for name in AXES if name not in given}
    return replace(plan, **opened, cluster=plan.cluster or "p4d")


class _Bar(Progress):
    """On standard error. It starts with the work, and leaves nothing beside an error's message."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        super().__init__(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self.add_task("", total=None)

    def show(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.update(self._task, description=stage, completed=done, total=total)

    def stop(self) -> None:
        self.update(self._task, visible=self.finished)
        self.live.stop()
        if self.finished and not self.console.is_interactive:
            self.console.line()
