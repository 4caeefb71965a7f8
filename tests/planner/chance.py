"""A planner that keeps, recomputes and offloads at random."""

import random
from types import SimpleNamespace

from parcomp.passes.place import Changes, keys


def at_random(program, job, budgets, salt=""):
    """Stands in for the planner. Each size of call gets other choices, and all ranks get the same."""
    generator, recipe = random.Random(f"{list(job.sizes.values())}{salt}"), []
    for step in program.steps:
        names = sorted(keys(step.segment).values()) if step.layer is not None else []
        share = generator.random()
        recomputed = frozenset(x for x in names if generator.random() < share)
        recipe.append(
            Changes(recomputed, frozenset(x for x in names if generator.random() < 0.4) - recomputed)
        )
    return SimpleNamespace(fits=True, recipe=tuple(recipe), memory=SimpleNamespace(peak=0))
