"""Scales a plan down to one machine and a small model, and says what changed. Never imports torch."""

from collections.abc import Callable, Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from parcomp.errors import PlanError
from parcomp.plan import Plan, resolve

Note = Callable[[str], None]

_COMFORTABLE_RANKS = 8
_MOST_RANKS_UNASKED = 16


def fit_world(plan: Plan, ranks: int | None, note: Note) -> tuple[Plan, int]:
    """The plan with a number for `shard` and without `global_tokens`, and the number of ranks to start."""
    degrees = {name: n for name in ("tp", "pp") if isinstance(n := getattr(plan, name), int) and n > 1}
    others = degrees.get("tp", 1) * degrees.get("pp", 1)
    named = "".join(f" x {name}={n}" for name, n in degrees.items())
    if ranks is not None and ranks % others:
        raise PlanError(
            f"--ranks {ranks} is no multiple of {named[3:]}. Use --ranks {2 * others}, or omit it."
        )
    if plan.shard == "auto":
        shard = 2 if ranks is None or ranks // others % 2 == 0 else ranks // others
        note(f"shard is auto: checking shard={shard}.")
    else:
        shard = plan.shard
    if ranks is not None and ranks % (shard * others):
        raise PlanError(
            f"--ranks {ranks} is no multiple of shard={shard}{named}. "
            f"Add --shard {ranks // others}, or omit --ranks."
        )
    plan = _without_global_tokens(replace(plan, shard=shard), shard * others, note)
    if ranks is None and shard * others > _COMFORTABLE_RANKS:
        fewer = min(shard, max(2, _COMFORTABLE_RANKS // others))
        if fewer * others > _MOST_RANKS_UNASKED:
            raise PlanError(
                f"shard={fewer}{named} needs {fewer * others} ranks on this machine. Lower a degree so that "
                f"{_MOST_RANKS_UNASKED} are enough, or start them all with "
                f"--shard {fewer} --ranks {fewer * others}."
            )
        if fewer < shard:
            note(f"shard={shard}{named} needs {shard * others} ranks: checking shard={fewer} instead.")
        shard = fewer
    return replace(plan, shard=shard), ranks or shard * others


def _without_global_tokens(plan: Plan, smallest_world: int, note: Note) -> Plan:
    # Also refuses what is not built. Tokens that do not divide among the fewest ranks divide among no more.
    resolve(replace(plan, accumulate=1), world=smallest_world, on_gpu=False)
    if plan.global_tokens is not None:
        note(f"global_tokens={plan.global_tokens} is left out: it only sizes the real job's batches.")
    return replace(plan, global_tokens=None)


def fit_layers(plan: Plan, layers: int, kept: int, note: Note) -> Plan:
    """Recomputes about the same share of the `kept` layers: none of none, all of all, and else some."""
    if not isinstance(plan.recompute, int) or kept == layers:
        return plan
    count = round(plan.recompute * kept / layers)
    if 0 < plan.recompute < layers:
        count = max(1, min(count, kept - 1))
    note(f"recompute={plan.recompute} of {layers} layers: checking recompute={count} of {kept}.")
    return replace(plan, recompute=count)


def fit_split(plan: Plan, modules: Collection[str], kept: Collection[str], note: Note) -> Plan:
    """Leaves out each pattern that names only modules which shrinking removed."""

    def matches(pattern: str, names: Collection[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in names)

    split = dict(plan.split or {})
    lost = [pattern for pattern in split if matches(pattern, modules) and not matches(pattern, kept)]
    for pattern in lost:
        note(f"split {pattern!r} is left out: the shrunk model has no such module.")
    changes: dict[str, Any] = {"split": {key: value for key, value in split.items() if key not in lost}}
    return replace(plan, **changes) if lost else plan
