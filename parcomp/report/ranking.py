"""A search's reports as one table."""

from collections.abc import Iterator, Sequence

from parcomp.plan.budgets import spelled_size
from parcomp.plan.fields import AXES, RARE_AXES
from parcomp.report.activations import CHEAPEST
from parcomp.report.data import Report
from parcomp.report.page import Page, many, rate, seconds
from parcomp.report.text import USUAL, choices, hardware, subject, verdict, write_advice, write_notes

_COLUMNS = ("shard", *AXES, "batch", "accumulate")
_TUNED = {"K": "keep_gathered", "P": "prefetch", "G": "gradient_buffers"}
_LEGEND = {"R": "recomputes to fit", "O": "offloads activations", "H": "hierarchical collectives"} | _TUNED


def ranking_text(reports: Sequence[Report], found: int) -> str:
    """`reports` are the first of the `found` plans that fit, or of the nearest misses."""
    page, best = Page(), reports[0]
    page.heading(f"{subject(best)}, on {hardware(best)}")
    if best.fits:
        page.heading(f"The fastest of {many(found, 'plan')} that fit{'s' * (found == 1)}, as predicted")
    else:
        page.heading("No plan fits. These come nearest")
    columns = [
        name for name in _COLUMNS if name not in RARE_AXES or any(getattr(x.plan, name) != 1 for x in reports)
    ]
    rows = [("", *columns, "memory", "step", "tok/s/GPU", "MFU", "")]
    for place, x in enumerate(reports, 1):
        degrees = (str(getattr(x.plan, field) or "-") for field in columns)
        figures = spelled_size(x.peak_bytes), seconds(x.step_s), rate(x.tokens_per_s_per_gpu), f"{x.mfu:.1%}"
        rows.append((str(place), *degrees, *figures, " ".join(_traits(x))))
    page.table(">" * (len(rows[0]) - 1) + "~", rows)
    used = {trait[0] for x in reports for trait in _traits(x)}
    if used:
        page.line("; ".join(f"{letter}: {words}" for letter, words in _LEGEND.items() if letter in used))
    page.heading(
        f"The {'best' if best.fits else 'nearest'}, with {many(best.tokens_per_step, 'token')} a step"
    )
    page.line(choices(best.plan))
    page.line(verdict(best))
    write_notes(page, best.notes)
    write_advice(page, best)
    return str(page)


def _traits(report: Report) -> Iterator[str]:
    plan, values = report.plan, [x for segment in report.segments for x in segment.activations]
    yield from "R" * any(x.reason == CHEAPEST for x in values)
    yield from "O" * any(x.placement == "offload" for x in values)
    yield from "H" * (plan.collectives == "hierarchical")
    yield from (f"{x}{getattr(plan, f)}" for x, f in _TUNED.items() if getattr(plan, f) != getattr(USUAL, f))
