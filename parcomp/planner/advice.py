"""What to change in a plan: the least that would make it fit, or what would make it faster."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from parcomp.errors import PlanError
from parcomp.plan import Plan
from parcomp.plan.resolution import divisors, settled
from parcomp.planner.outcome import Outcome
from parcomp.planner.search import LONG_SHARE, best
from parcomp.planner.study import Study

Change = dict[str, Any]

_MOST = 3
_WORTH = 1.02
_MOST_DOUBLINGS = 8
_TUNED = ("recompute", "offload", "collectives", "keep_gathered", "prefetch", "gradient_buffers")


class Advice(NamedTuple):
    change: Change  # to the plan that was asked for
    outcome: Outcome

    def __str__(self) -> str:
        return ", ".join(f"{field}={value!r}" for field, value in self.change.items())


def advise(study: Study, asked: Plan, outcome: Outcome) -> list[Advice]:
    """Every change has been priced, and fits. Remedies come smallest first, and gains largest first."""
    if not outcome.fits:
        found = (_first_that_fits(study, asked, x) for x in _remedies(study, asked, outcome))
        remedies = list(itertools.islice(filter(None, found), _MOST))
        return remedies or list(filter(None, [_first_that_fits(study, asked, _last_resorts(study, outcome))]))
    # The rest of the plan stays as it was settled, so that each costs one candidate and not a search.
    plan = outcome.plan
    tried = filter(None, (_first_that_fits(study, plan, [x]) for x in _gains(asked, outcome)))
    gains = [x for x in tried if x.outcome.tokens_per_s_per_gpu > _WORTH * outcome.tokens_per_s_per_gpu]
    return sorted(gains, key=lambda x: -x.outcome.tokens_per_s_per_gpu)[:_MOST]


def refusal(study: Study, asked: Plan, outcome: Outcome) -> PlanError:
    first, *others = [*map(str, advise(study, asked, outcome)), ""]
    remedy = f"The smallest change that fits is {first}" if first else "No change of degrees or batch fits"
    remedy += "".join(f"; or use {other}" for other in others if other)
    return PlanError(f"the plan does not fit. {outcome.placed.shortfall()} {remedy}.")


def _first_that_fits(study: Study, plan: Plan, changes: Iterable[Change]) -> Advice | None:
    for change in changes:
        machine = study.machine
        if "nodes" in change:
            node = machine.node or machine.world
            machine = replace(machine, world=change["nodes"] * node, node=node, is_real=False)
        try:
            found = best(study.on(machine), replace(plan, **change))
        except PlanError:
            continue
        if found.fits:
            return Advice(change, found)
    return None


def _remedies(study: Study, asked: Plan, outcome: Outcome) -> Iterator[Iterable[Change]]:
    """Kinds of change, from those that leave the job as it is to those that need more hardware."""
    plan, machine = outcome.plan, study.machine
    fixed = [field for field in _TUNED if getattr(asked, field) != "auto" and field != "collectives"]
    yield [*({field: "auto"} for field in fixed), *[dict.fromkeys(fixed, "auto")] * (len(fixed) > 1)]
    tp, shard, pp = settled(plan.tp), settled(plan.shard), settled(plan.pp)
    yield [{"microbatches": "auto"}] * (pp > 1 and asked.microbatches != "auto")
    yield ({"shard": n} for n in divisors(machine.world // (tp * pp)) if n > shard and asked.shard != "auto")
    yield ({"ep": n} for n in study.ep_degrees if n > settled(plan.ep) and asked.ep != "auto")
    yield _smaller_batches(outcome)
    needed = zip(
        ("memory", "host_memory"), (outcome.placed.memory.peak, outcome.placed.memory.host_peak), strict=True
    )
    there = machine.budgets(replace(plan, memory=None, host_memory=None))
    over = [
        (x, n, most)
        for (x, n), most, more in zip(needed, there, outcome.placed.excess, strict=True)
        if more > 0
    ]
    yield [{field: _size_text(n) for field, n, _ in over}] * all(n <= most for _, n, most in over)
    wider = (n for n in machine.tp_degrees if n > tp and asked.tp != "auto")
    yield ({"tp": n} | _free_shard(asked) for n in wider)
    longer = (
        n for n in divisors(machine.world // tp) if settled(plan.cp) < n <= study.length(plan) // LONG_SHARE
    )
    yield ({"cp": n} for n in longer if asked.cp != "auto")
    yield [{"offload": x} for x in ("optimizer", "all") if x != asked.offload]
    yield ({"nodes": n} | _free_shard(asked) for n in _more_nodes(study))


def _last_resorts(study: Study, outcome: Outcome) -> Iterator[Change]:
    """Everything at once, with more and more nodes."""
    plan = outcome.plan
    free: Change = dict.fromkeys(("shard", "tp", *_TUNED), "auto") | {"batch": 1, "accumulate": 1}
    free |= {"global_tokens": None} if plan.global_tokens else {}
    free |= {"cp": "auto"} if study.length(plan) >= 2 * LONG_SHARE else {}
    free |= {"ep": "auto"} if len(study.ep_degrees) > 1 else {}
    yield free
    yield from (free | {"nodes": nodes} for nodes in _more_nodes(study))


def _smaller_batches(outcome: Outcome) -> Iterator[Change]:
    """With as many more calls a step, so that the gradient stays the same."""
    call, accumulate = outcome.call, outcome.plan.accumulate
    batch = call.tensors[call.main].shape[0] if call.main is not None else 1
    for smaller in reversed(divisors(batch)[:-1]):
        yield {"batch": smaller, "accumulate": accumulate * batch // smaller}


def _free_shard(asked: Plan) -> Change:
    return {} if asked.shard == "auto" else {"shard": "auto"}


def _more_nodes(study: Study) -> Iterator[int]:
    machine = study.machine
    return (machine.nodes * 2**n for n in range(1, _MOST_DOUBLINGS + 1) if machine.on_gpu)


def _gains(asked: Plan, outcome: Outcome) -> Iterator[Change]:
    plan = outcome.plan
    yield from ({x: "auto"} for x in ("shard", *_TUNED) if getattr(asked, x) != "auto")
    if plan.reduce == "fp32" and outcome.timeline.exposed_comm_s > (_WORTH - 1) * outcome.timeline.step_s:
        yield {"reduce": "bf16"}
    if asked.batch is not None and plan.accumulate % 2 == 0:
        yield {"batch": 2 * asked.batch, "accumulate": plan.accumulate // 2}
    if asked.batch is not None:
        yield from itertools.islice(_smaller_batches(outcome), 1)


def _size_text(size: int) -> str | int:
    """Rounded up."""
    return f"{math.ceil(10 * size / 2**30) / 10:g}GiB" if size >= 2**30 else size
