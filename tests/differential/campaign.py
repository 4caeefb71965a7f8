"""Runs many cases, and holds them to a quota, so that refusing everything does not pass."""

import contextlib
import itertools
from collections import Counter

from tests.differential.judge import EQUAL, ILL_CONDITIONED, outcome
from tests.differential.shrink import shrink

# A sound compiler refuses far fewer, mostly for `microbatches` or a `split` that the drawn model cannot have.
LEAST_EQUAL = 1 / 2


def check_all(ranks, cases, fault=contextlib.nullcontext, shrinking=False):
    """Returns how many had each outcome. The first failure is raised, with its case as a note.

    A case that is refused for its microbatches is also run as the refusal advises.
    """
    counts, others, again = Counter(), [], []
    for case in itertools.chain(cases, again):
        try:
            found = outcome(ranks, case, fault)
        except Exception as error:
            error.add_note(f"The case:\n{case}")
            if shrinking:
                error.add_note(f"A smaller one:\n{smallest(ranks, case, fault, type(error))}")
            raise
        counts[found if found in (EQUAL, ILL_CONDITIONED) else "refused"] += 1
        others += [found] * (found != EQUAL)
        if "Use microbatches=1" in found and case.plan.get("microbatches", 1) != 1:
            again.append(case._replace(plan=case.plan | {"microbatches": 1}))
    assert counts[EQUAL] > LEAST_EQUAL * counts.total(), "too few were compared:\n" + "\n".join(others)
    return counts


def smallest(ranks, case, fault, kind):
    def fails(case):
        try:
            outcome(ranks, case, fault)
        except Exception as error:
            return type(error) is kind
        return False

    return shrink(case, fails)
