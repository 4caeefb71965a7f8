"""Makes a small check do what the planner would have the real job do."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from parcomp.plan import Cluster, Plan
from parcomp.plan.budgets import spelled_size
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import settled
from parcomp.planner.outcome import Outcome
from parcomp.planner.search import best
from parcomp.planner.study import Study
from parcomp.report.inquiry import inquire
from parcomp.report.page import many, settings
from parcomp.verify.scale import Note
from parcomp.verify.sources import Example, Source

_CHOSEN = (
    "shard",
    "tp",
    "cp",
    "ep",
    "pp",
    "microbatches",
    "cp_attention",
    "collectives",
    "keep_gathered",
    "prefetch",
    "gradient_buffers",
)
# In a call this small the weights' buffers outweigh the activations, unless those are counted many times.
_LIVE_CALLS = 16
_SHARES = (0.3, 0.6, 0.1)  # of the way from the leanest placement's peak to the fastest's


def as_planned(source: Source, plan: Plan, ranks: int | None, note: Note) -> tuple[Plan, bool]:
    """With what `explain` chooses for the whole model, and whether that recomputes values to fit."""
    model, example = source.weightless()
    inquiry = inquire(model, plan, example)
    machine = inquiry.study.machine
    if plan.nodes is None and isinstance(plan.shard, int):
        least = math.lcm(plan.shard, *(n for n in (plan.cp, plan.ep) if isinstance(n, int)))
        least *= math.prod(n for n in (plan.tp, plan.pp) if isinstance(n, int))
        machine = replace(machine, world=least) if machine.world % least else machine
    outcome = best(inquiry.study.on(machine), inquiry.asked)
    for text in inquiry.notes:
        note(text)
    # The ranks that were asked for decide a shard degree that is left open.
    fields = (x for x in _CHOSEN if getattr(plan, x) == "auto" and not (x == "shard" and ranks))
    chosen: dict[str, Any] = {field: getattr(outcome.plan, field) for field in fields}
    chosen = {field: value for field, value in chosen.items() if value != "auto"}
    if plan.accumulate != outcome.plan.accumulate:
        chosen["accumulate"] = outcome.plan.accumulate
    job = f"{machine.world} x {machine.cluster.gpu}"
    if chosen:
        note(f"On {job} the planner chooses {settings(chosen.items())}.")
    if not outcome.fits:
        note(f"On {job} the plan does not fit: checking what comes nearest.")
    if plan.offload == "auto" and outcome.placed.schedule.offloads:
        chosen["offload"] = "activations"
        note("The job offloads activations to fit: checking offload=activations.")
    return replace(plan, **chosen), _recomputing_steps(outcome) > 0


def tighten(model: nn.Module, plan: Plan, calls: Sequence[Example], ranks: int, note: Note) -> Plan:
    """With a budget that these calls meet only by recomputing. Of the calls, the last needs the most."""
    plan = replace(plan, batch=None, seq_len=None, live_calls=max(plan.live_calls, _LIVE_CALLS))
    node = ranks // (plan.nodes or 1)
    machine = Machine(ranks, Cluster(gpus_per_node=node), node, on_gpu=False)
    study = Study.of(model, plan, calls[-1], machine)
    # Where the real job offloads nothing, it is not the host that should make the room here.
    plan = replace(plan, offload="none") if plan.offload == "auto" else plan
    least, most = (study.price(replace(plan, memory=x)).placed.memory.peak for x in (1, None))
    for share in _SHARES:
        outcome = study.price(replace(plan, memory=round(least + share * (most - least))))
        if outcome.fits and (steps := _recomputing_steps(outcome)):
            budget = settled(outcome.plan.memory)
            note(
                f"The job recomputes value by value to fit. So does this check, in {many(steps, 'step')}, "
                f"under a memory of {spelled_size(budget)} for {plan.live_calls} live calls of any size."
            )
            return replace(plan, memory=budget)
    note("The job recomputes to fit, and no budget makes these small calls do so: checking recompute=full.")
    return replace(plan, recompute="full")


def _recomputing_steps(outcome: Outcome) -> int:
    return sum(bool(changes.recomputed) for changes in outcome.placed.recipe)
