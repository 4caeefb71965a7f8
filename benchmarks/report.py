"""What a contender's run yields, whether the contenders' losses agree, and the table that compares them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.cases import Case

# Two bf16 implementations round differently from the start, and then train slightly apart. The share is of
# the loss's fall so far, so that a contender whose updates do nothing fails.
LOSS_GAP = 5e-3
LOSS_GAP_SHARE_OF_FALL = 0.03


@dataclass
class Result:
    name: str
    step_ms: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_gib: float | None = None
    #: Set-up and the first step, with empty compiler caches.
    cold_s: float | None = None
    machine: str = ""
    skipped: str | None = None
    error: str | None = None

    @property
    def median_ms(self) -> float:
        return statistics.median(self.step_ms)

    def __str__(self) -> str:
        if not self.step_ms:
            return f"{self.name}: " + (
                f"skipped, {self.skipped}" if self.skipped else f"FAILED, {self.error}"
            )
        return (
            f"{self.name}: {self.median_ms:.1f} ms, peak {_figure(self.peak_gib, '.2f')} GiB, "
            f"cold {_figure(self.cold_s, '.0f')} s, loss {self.losses[0]:.4f} to {self.losses[-1]:.4f}"
        )


def disagreements(results: Sequence[Result]) -> list[str]:
    """One line for each contender whose losses part from those of the first peer that ran."""
    ran = sorted((result for result in results if result.losses), key=lambda r: r.name == "parcomp")
    found = []
    for result in ran:
        reference = ran[0]  # Checked against itself too, which catches NaN.
        for step, (loss, expected) in enumerate(zip(result.losses, reference.losses, strict=True)):
            bound = LOSS_GAP + LOSS_GAP_SHARE_OF_FALL * abs(reference.losses[0] - expected)
            if not abs(loss - expected) <= bound:
                found.append(
                    f"{result.name} has loss {loss:.4f} at step {step}, where {reference.name} has "
                    f"{expected:.4f} (allowed gap {bound:.4f})"
                )
                break
    return found


def table(case: Case, results: Sequence[Result]) -> str:
    """The comparison in Markdown. A peer over the case's budget is shown, but sets no standard."""

    def fits(result: Result) -> bool:
        return case.budget_gib is None or result.peak_gib is None or result.peak_gib <= case.budget_gib

    ran = [result for result in results if result.step_ms]
    peers = [result for result in ran if result.name != "parcomp" and fits(result)]
    best = min((peer.median_ms for peer in peers), default=None)
    leanest = min((peer.peak_gib for peer in peers if peer.peak_gib), default=None)
    heads = "Contender|Step ms|Min to max|Speed / best peer|Peak GiB|Peak / leanest peer|Cold s|Loss"
    rows = [heads.split("|")] + [
        [
            result.name + ("" if fits(result) else " (over budget)"),
            f"{result.median_ms:.1f}",
            f"{min(result.step_ms):.1f} to {max(result.step_ms):.1f}",
            _figure(best and best / result.median_ms, ".3f"),
            _figure(result.peak_gib, ".2f"),
            _figure(leanest and result.peak_gib and result.peak_gib / leanest, ".3f"),
            _figure(result.cold_s, ".0f"),
            f"{result.losses[0]:.4f} to {result.losses[-1]:.4f}",
        ]
        for result in ran
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    where = "one rank" if case.ranks == 1 else f"rank 0 of {case.ranks} on a stand-in wire"
    machine = f"; {ran[0].machine}" if ran else ""
    title = (
        f"{case.name}: {case.batch} x {case.length} tokens, {where}, median of {case.steps} steps{machine}"
    )
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([title, "", *lines, "", *(str(result) for result in results if not result.step_ms)])


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
