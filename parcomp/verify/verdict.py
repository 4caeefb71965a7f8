"""Joins the ranks' findings into one verdict for each case."""

from collections.abc import Sequence
from dataclasses import dataclass

from parcomp.verify import judge
from parcomp.verify.rank import Findings, Job


@dataclass(frozen=True)
class Difference:
    """A parameter whose gradient is wrong on `ranks`. `gap` is what the first of them saw."""

    gap: judge.Gap
    ranks: list[int]


@dataclass(frozen=True)
class Verdict:
    """`differences` go from the loss towards the inputs, so the first is the nearest to the fault."""

    case: str
    compared: int
    differences: list[Difference]
    #: A fault of all gradients together, where no single one has any.
    fault: str | None
    #: Of the gradients that match, the one that uses the most of its allowance.
    worst: judge.Gap | None

    @property
    def ok(self) -> bool:
        return not self.differences and not self.fault


def verdicts(job: Job, findings: Sequence[Findings]) -> list[Verdict]:
    return [_verdict(job, case, [own.gaps[case] for own in findings]) for case in job.cases]


def _verdict(job: Job, case: str, by_rank: list[list[judge.Gap]]) -> Verdict:
    reference = job.references[case]
    differences = []
    for views in zip(*by_rank, strict=True):
        if ranks := [rank for rank, gap in enumerate(views) if gap.fault]:
            differences.append(Difference(views[ranks[0]], ranks))
    fault = None
    if reference.bf16_errors is not None and not differences:
        faults = (
            judge.bf16_fault(own, reference.bf16_errors, job.plan.precision == "bf16") for own in by_rank
        )
        fault = next(filter(None, faults), None)
    matching = [gap for own in by_rank for gap in own if gap.allowed and not gap.fault]
    worst = max(matching, key=lambda gap: gap.share, default=None)
    compared = sum(gradient is not None for gradient in reference.gradients.values())
    return Verdict(case, compared, differences, fault, worst)
