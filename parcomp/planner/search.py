"""Ranks the plans that a plan's `auto` fields allow."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from parcomp.cache.choices import remembered
from parcomp.cost.memory import resident
from parcomp.errors import PlanError
from parcomp.ir.graph import packet
from parcomp.ir.operators_context import ops
from parcomp.plan import Plan
from parcomp.plan.fields import AXES
from parcomp.plan.resolution import divisors, settled
from parcomp.planner.outcome import Outcome
from parcomp.planner.study import Study
from parcomp.runtime.nodes import tiling

# Is told how many candidates have been priced, and how many there are.
Progress = Callable[[int, int], None]

# Memory is spent on more buffers or gathered layers only for this much speed.
_WORTH = 1.01
_DEEPEST_PREFETCH = 3
_LEADING = 5  # candidates, which are tuned
_LARGEST_BATCH = 64
# Each cp costs a run of the passes. It is tried where it leaves a rank this many tokens of a sequence, and
# down to the second number only if nothing else fits.
LONG_SHARE, _SHORT_SHARE = 4096, 256


def search(
    study: Study, asked: Plan, progress: Progress | None = None, batches: bool = False
) -> list[Outcome]:
    """An outcome for each pp, tp, cp, ep, batch and shard that could lead. Those that fit come first, the
    fastest leading, and then the nearest misses. With `batches`, a batch that nothing fixes is searched too.
    """
    outcomes: list[Outcome] = []
    refusals: list[PlanError] = []
    count = 0
    for pp, (tier, degrees) in itertools.product(
        _pp_degrees(study, asked), enumerate(_cp_tiers(study, asked))
    ):
        # The shortest shares are only for a plan that no other degree can describe.
        if tier and (any(x.fits for x in outcomes) or (outcomes and tier == 2)):
            continue
        if _is_past_the_best("pp", outcomes, pp):
            break
        candidates = list(_candidates(study, replace(asked, pp=pp), degrees, batches, refusals))
        for index, shards in enumerate(candidates, count):
            if progress is not None:
                progress(index, count + len(candidates))
            is_past = any(_is_too_wide(axis, outcomes, shards[0]) for axis in ("cp", "ep"))
            if not is_past and _may_lead(outcomes, shards[0]):
                try:
                    _price_shards(study, asked, shards, outcomes)
                except PlanError as error:
                    is_asked = all(getattr(shards[0], x) in (1, getattr(asked, x)) for x in ("ep", "pp"))
                    if shards[0].cp == 1 and is_asked:
                        raise
                    refusals.append(error)
        count += len(candidates)
    if not outcomes:
        raise refusals[0]
    outcomes.sort(key=_rank)
    outcomes[:_LEADING] = sorted((_with_best_attention(study, x) for x in outcomes[:_LEADING]), key=_rank)
    fastest = 0.0
    for index, outcome in enumerate(outcomes[:_LEADING]):
        # Tuning hides communication, so it cannot beat what would be left without any.
        # An example's sizes are no limit, so the memory that they leave is not spent.
        if outcome.fits and outcome.plan.batch is not None and _without_waiting(outcome) > fastest:
            outcomes[index] = _tuned(study, asked, outcome)
            fastest = max(fastest, outcomes[index].tokens_per_s_per_gpu)
    if progress is not None:
        progress(count, count)
    return sorted(outcomes, key=_rank)


def best(study: Study, asked: Plan) -> Outcome:
    """The first of `search`, which the cache on disk may spare."""
    return remembered(
        study.example.trace,
        asked,
        (study.machine, [tuple(shape) for shape in study.example.call.shapes]),
        lambda: search(study, asked)[0],
        study.price,
        lambda outcome: (outcome.plan, [outcome.timeline.step_s, outcome.placed.memory.peak]),
    )


def _rank(outcome: Outcome) -> tuple[bool, float, int]:
    figure = -outcome.tokens_per_s_per_gpu if outcome.fits else max(outcome.placed.excess)
    return not outcome.fits, figure, outcome.placed.memory.peak


def _without_waiting(outcome: Outcome) -> float:
    """Its tokens a second for each GPU, if communication neither stopped nor slowed computation."""
    timeline = outcome.timeline
    return (
        outcome.tokens_per_s_per_gpu
        * timeline.step_s
        / max(timeline.step_s - timeline.exposed_comm_s - outcome.plan.accumulate * timeline.slowdown_s, 1e-9)
    )


def _pp_degrees(study: Study, asked: Plan) -> tuple[int, ...]:
    return divisors(study.machine.world) if asked.pp == "auto" else (asked.pp,)


def _may_lead(outcomes: list[Outcome], plan: Plan) -> bool:
    """Whether a pipeline's idle time is less than what the best plan without one loses to waiting."""
    others = [x for x in outcomes if x.fits and x.plan.pp == 1]
    if plan.pp == 1 or not others:
        return True
    rows = plan.batch or settled(plan.pp)
    busy = rows / (rows + (settled(plan.pp) - 1) / plan.interleave)
    leader = min(others, key=_rank)
    return busy * _without_waiting(leader) > _WORTH * leader.tokens_per_s_per_gpu


def _cp_tiers(study: Study, asked: Plan) -> list[list[int]]:
    """Degrees that leave long shares, short ones, and shorter still."""
    if asked.cp != "auto":
        return [[asked.cp]]
    tiers: list[list[int]] = [[1], [], []]
    length = study.length(asked)
    for cp in (n for n in divisors(study.machine.world)[1:] if 2 * n <= length):
        tiers[(length < cp * LONG_SHARE) + (length < cp * _SHORT_SHARE)].append(cp)
    return tiers


def _ep_degrees(study: Study, asked: Plan, tp: int) -> list[int]:
    """Inside a node only the widest: a narrower group sends nearly as much, and gathers more weights."""
    if asked.ep != "auto":
        return [asked.ep]
    machine = study.machine
    able = asked.pp == 1 and asked.kernels != "torch"
    degrees = [n for n in study.ep_degrees if n == 1 or (able and machine.world % (n * tp) == 0)]
    inside = max(n for n in degrees if n == 1 or (machine.node or machine.world) % (n * tp) == 0)
    return [n for n in degrees if n == 1 or n >= inside]


def _is_past_the_best(axis: str, outcomes: Iterable[Outcome], degree: int) -> bool:
    """Whether a lower degree that fits was slower than one lower still."""
    speeds: dict[int, float] = {}
    for x in outcomes:
        if x.fits and (lower := getattr(x.plan, axis)) < degree:
            speeds[lower] = max(speeds.get(lower, 0.0), x.tokens_per_s_per_gpu)
    return bool(speeds) and speeds[max(speeds)] < max(speeds.values())


def _is_too_wide(axis: str, outcomes: list[Outcome], plan: Plan) -> bool:
    """The same, with the other degrees as they are."""
    others = [name for name in AXES if name != axis]
    alike = (x for x in outcomes if all(getattr(x.plan, name) == getattr(plan, name) for name in others))
    return _is_past_the_best(axis, alike, getattr(plan, axis))


def _price_shards(study: Study, asked: Plan, shards: list[Plan], outcomes: list[Outcome]) -> None:
    fitting = [plan for plan in shards if _state_fits(study, asked, plan)] or shards[-1:]
    for plan in reversed(fitting):
        outcomes.append(_first_guess(study, asked, plan))
        # Fewer shards leave less memory, so they fit no better and compute no faster.
        speeds = sorted((x.tokens_per_s_per_gpu for x in outcomes if x.fits), reverse=True)
        if not outcomes[-1].fits or _without_waiting(outcomes[-1]) < [*speeds, *[0] * _LEADING][_LEADING - 1]:
            break


def _with_best_attention(study: Study, outcome: Outcome) -> Outcome:
    """Left at `auto`, attention trades tokens for heads wherever those divide."""
    calls = (node for segment in outcome.placed.program.segments for node in segment.forward)
    if outcome.plan.cp_attention != "auto" or ops.to_heads not in map(packet, calls):
        return outcome
    return min(outcome, study.price(replace(outcome.plan, cp_attention="gather")), key=_rank)


def _candidates(
    study: Study, asked: Plan, cps: list[int], batches: bool, refusals: list[PlanError]
) -> Iterator[list[Plan]]:
    """For each tp, cp, ep and batch, the resolved plans of rising shard degree."""
    machine = study.machine
    tps = machine.tp_degrees if asked.tp == "auto" else (asked.tp,)
    degrees = [(tp, cp, ep) for tp in tps for cp in cps for ep in _ep_degrees(study, asked, tp)]
    for tp, cp, ep in degrees:
        try:
            widest = machine.resolve(replace(asked, tp=tp, cp=cp, ep=ep), heads=study.heads)
            shards = (
                divisors(machine.world // (tp * settled(widest.pp)))
                if asked.shard == "auto"
                else (asked.shard,)
            )
            shards = tuple(n for n in shards if asked.collectives != "hierarchical" or _tiles(study, n, tp))
            study.storage(widest)
        except PlanError as error:
            refusals.append(error)
            continue
        widest = replace(widest, microbatches=asked.microbatches)
        for sizes in _sizes(asked, widest, batches):
            yield [replace(widest, shard=shard, **sizes) for shard in shards or (widest.shard,)]


def _sizes(asked: Plan, resolved: Plan, batches: bool) -> Iterator[dict[str, Any]]:
    if resolved.pp != 1:  # The more rows a call has, the less of it is idle.
        yield {"batch": _LARGEST_BATCH} if resolved.batch is None and batches else {}
    elif asked.batch is None and asked.global_tokens is not None and asked.accumulate == 1:
        rows = settled(resolved.batch)
        yield from ({"batch": batch, "accumulate": rows // batch} for batch in reversed(divisors(rows)))
    elif resolved.batch is None and batches:
        yield from ({"batch": batch} for batch in divisors(_LARGEST_BATCH))
    else:
        yield {}


def _tiles(study: Study, shard: int, tp: int, on_two_levels: bool = False) -> bool:
    try:
        return tiling(study.machine.world, shard, tp, study.machine.node).has_two_levels or not on_two_levels
    except PlanError:
        return False


def _state_fits(study: Study, asked: Plan, plan: Plan) -> bool:
    leanest = replace(plan, gradient_buffers=1) if asked.gradient_buffers == "auto" else plan
    needs = resident(study.storage(plan), leanest)
    return all(
        x.total() / settled(plan.pp) <= budget
        for x, budget in zip(needs, study.machine.budgets(plan), strict=True)
    )


def _first_guess(study: Study, asked: Plan, plan: Plan) -> Outcome:
    outcome = study.price(plan) if plan.pp == 1 else _pipeline_guess(study, asked, plan)
    if not outcome.fits and asked.gradient_buffers == "auto" and plan.shard != 1 and plan.pp == 1:
        outcome = study.price(replace(plan, gradient_buffers=1))
    has_levels = _tiles(study, settled(plan.shard), settled(plan.tp), on_two_levels=True)
    if outcome.fits and asked.collectives == "auto" and has_levels:
        outcome = _faster(study, outcome, 1.0, collectives="hierarchical")
    return outcome


def _pipeline_guess(study: Study, asked: Plan, plan: Plan) -> Outcome:
    """From microbatches of one row, to larger ones while they are faster."""
    counts = (
        divisors(plan.batch)[::-1] if plan.batch and asked.microbatches == "auto" else (plan.microbatches,)
    )
    outcome = study.price(plan := replace(plan, microbatches=counts[0]))
    if not outcome.fits and asked.keep_gathered == "auto":
        outcome = study.price(replace(plan, keep_gathered=0))
    for count in counts[1:] if outcome.fits else ():
        if (larger := _faster(study, outcome, _WORTH, microbatches=count)) is outcome:
            break
        outcome = larger
    return outcome


def _tuned(study: Study, asked: Plan, outcome: Outcome) -> Outcome:
    """Trades memory for less waiting, one field at a time."""

    def waits() -> bool:
        return _without_waiting(outcome) > _WORTH * outcome.tokens_per_s_per_gpu

    layers = len(outcome.placed.program.storage.layers)
    if asked.keep_gathered == "auto" and not outcome.plan.keep_gathered and waits():
        for count in sorted({-(-layers // parts) for parts in (8, 4, 2, 1)}):
            tried = study.price(replace(outcome.plan, keep_gathered=count))
            if not tried.fits or tried.tokens_per_s_per_gpu < outcome.tokens_per_s_per_gpu:
                break
            outcome = _faster(study, outcome, _WORTH, keep_gathered=count)
    for depth in range(2, _DEEPEST_PREFETCH + 1) if asked.prefetch == "auto" else ():
        if waits() and outcome.plan.prefetch == depth - 1:
            outcome = _faster(study, outcome, _WORTH, prefetch=depth)
    if asked.gradient_buffers == "auto" and outcome.plan.gradient_buffers == 2 and waits():
        outcome = _faster(study, outcome, _WORTH, gradient_buffers=3)
    return outcome


def _faster(study: Study, outcome: Outcome, by: float, **changes: Any) -> Outcome:
    with contextlib.suppress(PlanError):
        other = study.price(replace(outcome.plan, **changes))
        if other.fits and other.tokens_per_s_per_gpu > by * outcome.tokens_per_s_per_gpu:
            return other
    return outcome
