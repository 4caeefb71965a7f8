"""`parcomp rehearse`: its flags, and its report as text and as JSON."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.measuring import Device, DeviceOption, stages
from parcomp.cli.models import ModelArgument, TrustFlag, resolve_model
from parcomp.cli.studies import check_early, study_model
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json
from parcomp.errors import ParcompError
from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size
from parcomp.plan.fields import RARE_AXES

if TYPE_CHECKING:
    from parcomp.measure.comparison import Comparison
    from parcomp.report.inquiry import Inquiry

_SHOWN = ("shard", "tp", "batch", "seq_len", "accumulate", "precision", "recompute", "offload", "collectives")


def rehearse(
    model: ModelArgument,
    plan: Plan,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time, after two that warm up.")] = 5,
    device: DeviceOption = Device.CUDA,
    trust: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run one rank of the whole job on one GPU, and print its memory and time beside the prediction."""
    check_early(plan)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ParcompError("a rehearsal is one process that plays a rank. Start it without torchrun.")

    from parcomp.measure import rehearsal
    from parcomp.measure.comparison import compare
    from parcomp.measure.device import choose
    from parcomp.planner.advice import refusal

    choose(device)
    with quietly():
        inquiry = _with_values(model, trust, study_model(model, plan, trust))
        outcome = inquiry.outcome
        failure = None if outcome.fits else str(refusal(inquiry.study, inquiry.asked, outcome))
        outcome = outcome.at(0)
        try:
            if failure is None:
                with stages("Rehearsing", 1 + rehearsal.WARM_UP + steps) as start:
                    ran = rehearsal.rehearse(inquiry.study, outcome, steps, start)
        except rehearsal.Mismatch as error:
            failure = str(error)
    if failure is not None:
        if as_json:
            say_json({"model": model, "ok": False, "failure": failure, "notes": inquiry.notes})
        stop(FAILED, failure)
    found = compare(outcome, ran)
    notes = (*inquiry.notes, *found.notes)
    if as_json:
        say_json({"model": model, **found.to_dict(), "notes": notes})
    elif found.failure is None:
        print_report(type(inquiry.model).__name__, found, notes)
    if found.failure is not None:
        stop(FAILED, found.failure)


def _with_values(name: str, trust: bool, inquiry: "Inquiry") -> "Inquiry":
    """A factory's own code may be all that can initialise its model, so that is built as it stands."""
    from parcomp.report.inquiry import inquire
    from parcomp.trace.huggingface import has_adapters, pretrained_parts

    if inquiry.model in pretrained_parts(inquiry.model) and not has_adapters(inquiry.model):
        return inquiry
    model, example = resolve_model(name, lambda _: None, trust).build()
    # The sizes that were assumed are in the plan by now, so only the first inquiry's notes tell of them.
    built = inquire(model if model.training else model.train(), inquiry.asked, example)
    return replace(built, notes=inquiry.notes)


def print_report(name: str, found: "Comparison", notes: tuple[str, ...]) -> None:
    predicted, measured, count = found.predicted, found.measured, len(found.measured.steps_s)
    say(f"{name} as rank 0 of {found.world}, on one {found.device}", style="bold")
    shown = (*_SHOWN[:2], *(x for x in RARE_AXES if getattr(found.plan, x) != 1), *_SHOWN[2:])
    say(", ".join(f"{field}={getattr(found.plan, field)}" for field in shown))
    rows = [
        ("", "measured", "predicted", "error"),
        (
            "Peak memory, allocated",
            _size(measured.peak_bytes),
            _size(predicted.peak_bytes),
            _error(found.peak_error),
        ),
        ("Peak memory, reserved", _size(measured.reserved_bytes), "", ""),
        ("Allocator's cap", _size(measured.cap_bytes), "", ""),
        ("Host memory, pinned", _size(measured.pinned_bytes), _size(predicted.pinned_bytes), ""),
        ("Host memory, all tensors", "", _size(predicted.host_bytes), ""),
        ("Host memory, whole process", _size(measured.process_bytes), "", ""),
        (
            "Step on a free wire",
            _time(measured.step_s),
            _time(predicted.free_wire_step_s),
            _error(found.step_error),
        ),
    ]
    say("", *(f"  {row[0]:<27}{row[1]:>13}{row[2]:>13}{row[3]:>9}".rstrip() for row in rows))
    say(
        "",
        f"The measured step is the median of {count}, from {_time(min(measured.steps_s))} to "
        f"{_time(max(measured.steps_s))}. Local copies stood in for the collectives.",
        f"The step on a free wire is predicted for the {predicted.gpu}.",
        f"Predicted, not measured: a step with the plan's cluster and wire takes {_time(predicted.step_s)}.",
    )
    for note in notes:
        say(note, style="yellow")


def _size(size: int | None) -> str:
    if size is None:
        return "not measured"
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else spelled_size(size)


def _time(seconds: float | None) -> str:
    return "not measured" if seconds is None else f"{1e3 * seconds:,.1f} ms"


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:+.1%}"
