"""The one way from a command's MODEL and plan to the study that prices them."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from parcomp.cli.models import resolve_model
from parcomp.errors import PlanError
from parcomp.plan import Plan
from parcomp.plan.machine import Machine

if TYPE_CHECKING:
    from parcomp.report.inquiry import Inquiry

_STDOUT, _STDERR = 1, 2
# Far beyond any job, so these catch a slip of the hand before it overflows a tensor's size.
_LARGEST = {"nodes": 2**20, "batch": 2**20, "seq_len": 2**25, "global_tokens": 2**36}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps stdout for the command's result. A model may print, and so does HiGHS, from C."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(kept, _STDOUT)
        os.close(kept)


def check_early(plan: Plan) -> None:
    """Refuses what no model could run with, before torch is imported."""
    for field, most in _LARGEST.items():
        if (n := getattr(plan, field) or 0) > most:
            raise PlanError(f"{field}={n} is more than can be priced. Use at most {most}.")
    left_open: dict[str, Any] = {
        name: 1 for name in ("tp", "cp", "ep", "pp") if getattr(plan, name) == "auto"
    }
    left_open |= {"microbatches": "auto", "interleave": 1} if plan.pp == "auto" else {}
    if left_open or plan.seq_len is None:
        plan = replace(plan, global_tokens=None)
    Machine.described(plan).resolve(replace(plan, **left_open))


def study_model(name: str, plan: Plan, *, open_batch: bool = False) -> "Inquiry":
    """The result has `model`, `study`, `asked`, `notes`, the best `outcome` and its `title`.

    Call it, and use the result, inside `quietly()`: another size can need another trace.
    """
    return study_plans(name, [plan], open_batch=open_batch)[0]


def study_plans(name: str, plans: list[Plan], *, open_batch: bool = False) -> "list[Inquiry]":
    """With one trace, where the plans allow."""
    for plan in plans:
        check_early(plan)
    notes: list[str] = []
    model, example = resolve_model(name, notes.append).weightless()

    from parcomp.report.inquiry import inquire

    found: list[Inquiry] = []
    for plan in plans:
        found.append(inquire(model, plan, example, open_batch=open_batch, after=found[-1] if found else None))
    return [replace(inquiry, notes=(*notes, *inquiry.notes)) for inquiry in found]
