"""Scales a plan down to one machine and a small model, and says what changed. Never imports torch."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from parcomp.errors import PlanError
from parcomp.plan import Plan, resolve
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import divisors, settled

Note = Callable[[str], None]

_COMFORTABLE_RANKS = 8
_MOST_RANKS_UNASKED = 16
_TWO_LEVELS = 4  # the fewest ranks of a shard group that make several nodes of several
_FEW_EXPERT_RANKS = 4
OF_THE_JOB = ("cluster", "nodes", "memory", "host_memory")


def fit_world(plan: Plan, ranks: int | None, note: Note) -> tuple[Plan, int]:
    """The plan with a number for `shard` and without `global_tokens`, and the number of ranks to start."""
    if plan.precision == "fp8":
        raise PlanError(
            "verify cannot judge precision='fp8', whose rounding would hide the faults that it looks for. "
            "Check the same plan with --precision fp32 and bf16."
        )
    degrees = {name: n for name in ("tp", "pp") if isinstance(n := getattr(plan, name), int) and n > 1}
    others = degrees.get("tp", 1) * degrees.get("pp", 1)
    named = "".join(f" x {name}={n}" for name, n in degrees.items())
    if ranks is not None and ranks % others:
        raise PlanError(
            f"--ranks {ranks} is no multiple of {named[3:]}. Use --ranks {2 * others}, or omit it."
        )
    cp = plan.cp if isinstance(plan.cp, int) else 1
    if cp > 1 and (ranks % (cp * others) if ranks else cp * others > _MOST_RANKS_UNASKED):
        raise PlanError(
            f"cp={cp}{named} needs a multiple of {cp * others} ranks on this machine. Check a lower cp, or "
            f"start them all with --ranks {cp * others}."
        )
    plan = _fit_ep(plan, others, ranks, note)
    cp = math.lcm(cp, plan.ep if isinstance(plan.ep, int) else 1)  # Both take their ranks as cp does.
    has_levels = plan.collectives == "hierarchical" and _TWO_LEVELS * others <= (ranks or _MOST_RANKS_UNASKED)
    least = _TWO_LEVELS if has_levels else 2
    if plan.shard == "auto":
        shard = least if ranks is None or ranks // others % least == 0 else ranks // others
        note(f"shard is auto: checking shard={shard}.")
    else:
        shard = plan.shard
    if ranks is not None and ranks % (shard * others):
        raise PlanError(
            f"--ranks {ranks} is no multiple of shard={shard}{named}. "
            f"Add --shard {ranks // others}, or omit --ranks."
        )
    has_replicas = (
        plan.shard != "auto" and plan.nodes is not None and Machine.described(plan).world > shard * others
    )
    plan = _without_global_tokens(replace(plan, shard=shard), math.lcm(shard, cp) * others, note)
    if ranks is None:
        fewer = min(shard, max(least, _COMFORTABLE_RANKS // (others * (1 + has_replicas))))
        if fewer * others > _MOST_RANKS_UNASKED:
            raise PlanError(
                f"shard={fewer}{named} needs {fewer * others} ranks on this machine. Lower a degree so that "
                f"{_MOST_RANKS_UNASKED} are enough, or start them all with "
                f"--shard {fewer} --ranks {fewer * others}."
            )
        if math.lcm(fewer, cp) * others > _MOST_RANKS_UNASKED:
            fewer = max(n for n in divisors(cp) if n <= fewer)
        if fewer < shard:
            note(f"shard={shard}{named} needs {shard * others} ranks: checking shard={fewer} instead.")
        shard, ranks = fewer, math.lcm(fewer, cp) * others
        has_replicas = has_replicas and ranks == shard * others
        if has_replicas and 2 * ranks <= _COMFORTABLE_RANKS:
            ranks *= 2
            note("The job has replicas: checking 2.")
        elif has_replicas:
            note(f"The job's replicas are not checked. Add --shard {shard} --ranks {2 * ranks} for that.")
    return _on_one_machine(replace(plan, shard=shard), ranks, others, note), ranks


def _fit_ep(plan: Plan, others: int, ranks: int | None, note: Note) -> Plan:
    """A shrunk model has at most 8 experts, and a few ranks show all that more would."""
    if not isinstance(plan.ep, int) or plan.ep == 1:
        return plan
    fewer = _FEW_EXPERT_RANKS if others == 1 else 2
    if ranks is None and plan.ep > fewer and plan.ep % fewer == 0:
        note(f"ep={plan.ep}: checking ep={fewer} instead.")
        return replace(plan, ep=fewer)
    if ranks is not None and ranks % (plan.ep * others):
        raise PlanError(f"--ranks {ranks} is no multiple of the {plan.ep * others} that ep={plan.ep} needs.")
    return plan


def _without_global_tokens(plan: Plan, smallest_world: int, note: Note) -> Plan:
    # Tokens that do not divide among the fewest ranks divide among no more.
    resolve(replace(plan, accumulate=1), world=smallest_world, on_gpu=False)
    if plan.global_tokens is not None:
        note(f"global_tokens={plan.global_tokens} is left out: it only sizes the real job's batches.")
    return replace(plan, global_tokens=None)


def _on_one_machine(plan: Plan, ranks: int, others: int, note: Note) -> Plan:
    """Without the real job's hardware. Hierarchical collectives get nodes that are groups of local ranks."""
    if given := [name for name in OF_THE_JOB if getattr(plan, name) is not None]:
        note(f"Left out, since they describe the real job: {', '.join(given)}.")
    plan = replace(plan, cluster=None, nodes=None, memory=None, host_memory=None)
    if plan.collectives != "hierarchical":
        return plan
    shard = settled(plan.shard)
    if len(divisors(shard)) < 3:
        note(f"shard={shard} cannot lie on several nodes of several ranks, so its collectives are flat.")
        return replace(plan, nodes=1)
    node = divisors(shard)[-2] * others
    note(f"collectives=hierarchical: the ranks play {ranks // node} nodes of {node}.")
    return replace(plan, nodes=ranks // node)


def fit_layers(plan: Plan, layers: int, kept: int, note: Note) -> Plan:
    """A count of layers stays about the same share of the `kept`: none of none, all of all, and else some."""
    changes: dict[str, Any] = {}
    for name in ("recompute", "keep_gathered") if kept != layers else ():
        if isinstance(asked := getattr(plan, name), int) and asked:
            count = round(asked * kept / layers)
            changes[name] = max(1, min(count, kept - 1)) if asked < layers else count
            note(f"{name}={asked} of {layers} layers: checking {name}={changes[name]} of {kept}.")
    if plan.offload != "none" and 0 < kept < plan.offload_horizon <= layers:
        changes["offload_horizon"] = kept
        note(f"offload_horizon={plan.offload_horizon} would leave nothing to offload: checking {kept}.")
    return replace(plan, **changes)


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
