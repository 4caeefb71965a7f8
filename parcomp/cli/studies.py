"""The one way from a command's MODEL and plan to the study that prices them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from parcomp.cli.models import resolve_model
from parcomp.plan import Plan
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import check_priceable, without_open_degrees

if TYPE_CHECKING:
    from parcomp.report.inquiry import Inquiry


def check_early(plan: Plan) -> None:
    """Refuses what no model could run with, before torch is imported."""
    check_priceable(plan)
    if plan.seq_len is None:
        plan = replace(plan, global_tokens=None)
    Machine.described(plan).resolve(without_open_degrees(plan))


def study_model(name: str, plan: Plan, trust: bool = False, *, open_batch: bool = False) -> "Inquiry":
    """With `trust`, the model's remote code may run.

    Call it, and use the result, inside `quietly()`: another size can need another trace.
    """
    return study_plans(name, [plan], trust, open_batch=open_batch)[0]


def study_plans(name: str, plans: list[Plan], trust: bool, *, open_batch: bool = False) -> "list[Inquiry]":
    """With one trace, where the plans allow."""
    for plan in plans:
        check_early(plan)
    notes: list[str] = []
    model, example = resolve_model(name, notes.append, trust).weightless()

    from parcomp.report.inquiry import inquire

    found: list[Inquiry] = []
    for plan in plans:
        found.append(inquire(model, plan, example, open_batch=open_batch, after=found[-1] if found else None))
    return [replace(inquiry, notes=(*notes, *inquiry.notes)) for inquiry in found]
