"""The one way from a command's MODEL and plan to the study that prices them."""

import contextlib
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from parcomp.cli.models import resolve_model
from parcomp.plan import Plan
from parcomp.plan.machine import Machine

if TYPE_CHECKING:
    from parcomp.report.inquiry import Inquiry


def quietly() -> contextlib.AbstractContextManager[object]:
    """A model may print whenever it is built or traced, and stdout is for the command's result alone."""
    return contextlib.redirect_stdout(sys.stderr)


def check_early(plan: Plan) -> None:
    """Refuses what no model could run with, before torch is imported."""
    if plan.tp == "auto" or plan.seq_len is None:
        plan = replace(plan, global_tokens=None)
    Machine.described(plan).resolve(replace(plan, tp=1) if plan.tp == "auto" else plan)


def study_model(name: str, plan: Plan, *, open_batch: bool = False) -> "Inquiry":
    """The result has `model`, `study`, `asked`, `notes`, the best `outcome` and its `title`.

    Call it, and use the result, inside `quietly()`: another size can need another trace.
    """
    check_early(plan)
    notes: list[str] = []
    model, example = resolve_model(name, notes.append).weightless()

    from parcomp.report.inquiry import inquire

    inquiry = inquire(model, plan, example, open_batch=open_batch)
    return replace(inquiry, notes=(*notes, *inquiry.notes))
