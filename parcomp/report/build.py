"""Puts a report together."""

from torch import nn

from parcomp.example import Arguments
from parcomp.plan import Plan
from parcomp.planner.study import Outcome
from parcomp.report.data import Report
from parcomp.report.inquiry import Inquiry, inquire


def explain(model: nn.Module, plan: Plan | None = None, *, example: Arguments | None = None) -> Report:
    """Predicts a training step on the plan's `cluster` and `nodes`, with no GPU, weights or process group.

    `example` is as for `compile`. A plan that does not fit is reported, not refused. The model is left as
    it was.
    """
    inquiry = inquire(model, Plan() if plan is None else plan, example)
    return report_on(inquiry, inquiry.outcome)


def report_on(inquiry: Inquiry, outcome: Outcome, with_advice: bool = True) -> Report:
    return Report(
        plan=outcome.plan,
        parameters=sum(p.numel() for p in inquiry.model.parameters()),
        fits=outcome.fits,
        peak_bytes=outcome.placed.memory.peak,
        step_s=outcome.timeline.step_s,
        tokens_per_s_per_gpu=outcome.tokens_per_s_per_gpu,
        exposed_comm_s=outcome.timeline.exposed_comm_s,
        notes=inquiry.notes,
    )
