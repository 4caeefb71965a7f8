"""The largest allocations that are neither state nor kept for backward, as the memory model counts them."""

from collections import Counter
from collections.abc import Iterator

from parcomp.cost.allocations import effects
from parcomp.ir.graph import packet
from parcomp.ir.schedule import Action, Phase
from parcomp.planner.outcome import Outcome
from parcomp.report.data import Buffer
from parcomp.report.naming import Named, unit_name
from parcomp.runtime import buffers

_MOST = 8
_POOLS = {
    "gathered weights of a layer": buffers.weight_buffers,
    "gradient of a layer": buffers.gradient_buffers,
    "staging for the host's state": buffers.staging_buffers,
}


def largest_buffers(outcome: Outcome, named: list[Named]) -> tuple[Buffer, ...]:
    found = [*_shared(outcome), *_of_units(outcome), *_temporaries(outcome, named)]
    return tuple(sorted((x for x in found if x.bytes and x.count), key=lambda x: -x.bytes)[:_MOST])


def _shared(outcome: Outcome) -> Iterator[Buffer]:
    storage = outcome.placed.program.storage
    for name, pool in _POOLS.items():
        found = pool(storage, outcome.plan)
        yield Buffer(name=name, bytes=found.size * found.dtype.itemsize, count=found.count)


def _of_units(outcome: Outcome) -> Iterator[Buffer]:
    """Of those that get memory of their own."""
    plan, schedule = outcome.plan, outcome.placed.schedule
    becomes_state = plan.shard == 1 and plan.reduce == "fp32" and not buffers.masters_on_host(plan)
    becomes_state = becomes_state and plan.accumulate == plan.live_calls == 1
    counts: Counter[tuple[str, int]] = Counter()
    for action, index in dict.fromkeys(
        (task.action, task.subject) for task in schedule.tasks if task.fills and task.fills.turn is None
    ):
        if action is Action.GATHER:
            unit = schedule.program.storage.units[index]
            size = sum(buffers.gathered_sizes(unit, plan)) * buffers.DTYPES[plan.precision].itemsize
            counts[f"gathered weights of {unit_name(unit)}", size] += 1
        elif action is Action.CLAIM and plan.pp != 1:
            unit = schedule.program.storage.units[index]
            counts[f"gradient of {unit_name(unit)}", unit.trained.size * buffers.MASTER_DTYPE.itemsize] += 1
        elif action is Action.CLAIM and not becomes_state:
            unit = schedule.program.storage.units[index]
            size = unit.trained.size * buffers.DTYPES[plan.reduce].itemsize
            counts[f"gradient of {unit_name(unit)}", size] = 1
    yield from (Buffer(name=name, bytes=size, count=count) for (name, size), count in counts.items())


def _temporaries(outcome: Outcome, named: list[Named]) -> Iterator[Buffer]:
    """Variants of a layer have the same ones, so each is named for the first that has it."""
    seen = set()
    for segment, function, _, names in named:
        for phase in Phase:
            for effect in effects(segment, phase, outcome.job):
                kernel = effect.launch.kernel or getattr(packet(effect.launch.node), "__name__", "a kernel")
                own = [(names[x], size) for x, size in effect.fresh if x not in segment.saved]
                for name, size in (*own, (f"workspace of {kernel}", effect.scratch)):
                    if (segment.name, name, size) not in seen:
                        seen.add((segment.name, name, size))
                        yield Buffer(name=f"{name} in {function}_{phase.value}", bytes=size, count=1)
