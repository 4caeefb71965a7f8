"""`parcomp verify`: its flags, and its report as text and as JSON."""

import math
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.models import ModelArgument, TrustFlag, resolve_model
from parcomp.cli.studies import check_early
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json
from parcomp.plan import Plan, limits
from parcomp.plan.fields import RARE_AXES
from parcomp.plan.resolution import without_open_degrees
from parcomp.report.page import many
from parcomp.verify.scale import OF_THE_JOB, fit_world

if TYPE_CHECKING:
    from parcomp.verify.check import Report
    from parcomp.verify.judge import Gap
    from parcomp.verify.verdict import Verdict

_MOST_LISTED = 5


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def verify(
    model: ModelArgument,
    plan: Plan,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1, max=limits.LOCAL_RANKS, help="Ranks to start: shard x tp, or a multiple for replicas."
        ),
    ] = None,
    device: Annotated[
        Device, typer.Option(help="Where the ranks run. Several can share a GPU.")
    ] = Device.AUTO,
    shrink: Annotated[bool, typer.Option(help="Check a small copy of a large config.")] = True,
    timeout: Annotated[int, typer.Option(min=1, max=10**9, help="Seconds that the ranks may take.")] = 600,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a plan on local ranks, and compare every gradient with the unmodified model's."""
    notes: list[str] = []

    def note(text: str) -> None:
        notes.append(text)
        say(text, style="dim", stderr=True)

    fixed = without_open_degrees(plan)
    needs_planning = fixed != plan or any(getattr(plan, name) is not None for name in OF_THE_JOB)
    # What is wrong with the plan is found before torch is imported.
    if needs_planning and plan.nodes is None and plan.shard != "auto":  # Its degrees then size the job.
        check_early(Plan(cluster=plan.cluster, batch=plan.batch, seq_len=plan.seq_len))
    elif needs_planning:
        check_early(plan)
    fit_world(fixed, ranks, lambda _: None)
    with quietly():
        source = resolve_model(model, note, trust)

        from parcomp.verify.check import LocalRanks, check, count_gpus
        from parcomp.verify.launch import RankFailure
        from parcomp.verify.planning import as_planned

        plan, is_tight = as_planned(source, plan, ranks, note) if needs_planning else (plan, False)
        plan, world = fit_world(plan, ranks, note)
        machine = LocalRanks(world, count_gpus(device))
        try:
            report = check(source, plan, machine, shrink, timeout, note, is_tight)
        except RankFailure as failure:
            stop(FAILED, str(failure))
    if as_json:
        say_json({"ok": report.ok, "model": model, **report_as_json(report), "notes": notes})
    else:
        print_report(report)
    if not report.ok:
        raise typer.Exit(FAILED)


def print_report(report: "Report") -> None:
    ranks, gpus = report.machine.ranks, min(report.machine.gpus, report.machine.ranks)
    where = f"{many(ranks, 'rank')} on {many(gpus, 'GPU') if gpus else 'the CPU'}"
    degrees = "shard", "tp", *(x for x in RARE_AXES if getattr(report.plan, x) != 1)
    shown = (*degrees, "precision", "reduce", "recompute", "offload", "collectives", "kernels")
    say(f"{report.architecture}, {report.parameters:,} parameters, {where}", style="bold")
    say(", ".join(f"{name}={getattr(report.plan, name)}" for name in shown))
    if report.tensor_parallelism:
        _say_section("Tensor parallelism:", *report.tensor_parallelism)
    if report.context_parallelism:
        _say_section("Context parallelism:", *report.context_parallelism)
    for verdict in report.verdicts:
        _say_section(*_describe(verdict))
    if report.ok:
        say("OK: every gradient matches the unmodified model's.", style="bold green")
    elif first := _first_difference(report):
        say(f"FAILED: nearest the loss, the first gradient that differs is that of {first}", style="bold red")
    else:
        say("FAILED: each gradient is within its own bound, but together they are not.", style="bold red")


def _say_section(heading: str, *lines: str) -> None:
    say(heading, *(f"  {line}" for line in lines))


def _describe(verdict: "Verdict") -> list[str]:
    title, differences = f"{verdict.case.capitalize()} batch:", verdict.differences
    if verdict.fault:
        return [f"{title} {verdict.fault}"]
    if not differences:
        worst = verdict.worst
        closest = [f"nearest its bound: {worst.name}, at {worst.share:.0%} of it"] if worst else []
        return [f"{title} {verdict.compared} of {verdict.compared} gradients match", *closest]
    lines = [f"{title} {len(differences)} of {verdict.compared} gradients differ"]
    for found in differences[:_MOST_LISTED]:
        lines.append(f"{found.gap.name} {found.gap.fault} (rank {', '.join(map(str, found.ranks))})")
    if more := len(differences[_MOST_LISTED:]):
        lines.append(f"and {more} more, which --json lists")
    return lines


def report_as_json(report: "Report") -> dict[str, Any]:
    return {
        "first_difference": _first_difference(report),
        "architecture": report.architecture,
        "parameters": report.parameters,
        "device": "cuda" if report.machine.gpus else "cpu",
        "ranks": report.machine.ranks,
        "plan": report.plan.to_dict(),
        "tensor_parallelism": report.tensor_parallelism,
        "context_parallelism": list(report.context_parallelism),
        "checks": [
            {
                "batch": verdict.case,
                "ok": verdict.ok,
                "compared": verdict.compared,
                "fault": verdict.fault,
                "worst_match": _gap_as_json(verdict.worst) if verdict.worst else None,
                "differences": [_gap_as_json(x.gap) | {"ranks": x.ranks} for x in verdict.differences],
            }
            for verdict in report.verdicts
        ],
    }


def _gap_as_json(gap: "Gap") -> dict[str, Any]:
    numbers = {"error": gap.error, "norm": gap.size, "allowed": gap.allowed}
    # JSON has no NaN or infinity.
    numbers = {key: n if n is not None and math.isfinite(n) else None for key, n in numbers.items()}
    return {"parameter": gap.name, "fault": gap.fault, **numbers}


def _first_difference(report: "Report") -> str | None:
    return next((found.gap.name for verdict in report.verdicts for found in verdict.differences), None)
