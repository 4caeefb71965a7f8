"""What a search chose for a trace, so that the next one need only price the winner."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from parcomp.cache.fingerprint import Fingerprints
from parcomp.cache.folder import Folder, log
from parcomp.cache.traces import identity
from parcomp.ir.program import Trace
from parcomp.plan import Plan

Outcome = TypeVar("Outcome")


def remembered(
    trace: Trace,
    asked: Plan,
    setting: object,
    search: Callable[[], Outcome],
    price: Callable[[Plan], Outcome],
    summary: Callable[[Outcome], tuple[Plan, list[float]]],
) -> Outcome:
    """`search()`, which depends on the trace, the plan that was asked for and `setting`.

    `summary` gives an outcome's plan and figures. An earlier winner is taken if it has the same figures now.
    """
    folder, traced = Folder.chosen(), identity(trace)
    if folder is None or traced is None:
        return search()
    key = None
    try:
        key = Fingerprints().of((traced, asked, setting))
        for path, (changes, figures) in folder.entries("choices", key):
            outcome = price(dataclasses.replace(asked, **changes))
            if summary(outcome)[1] == figures:
                folder.mark_used(path)
                return outcome
    except Exception as error:
        log.info("no earlier search serves: %r", error)
    outcome = search()
    plan, figures = summary(outcome)
    if key is not None:
        folder.add("choices", key, [_changes(asked, plan), figures])
    return outcome


def _changes(asked: Plan, plan: Plan) -> dict[str, Any]:
    values = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
    return {
        name: x for name, x in values.items() if x != getattr(asked, name) and isinstance(x, int | str | None)
    }
