"""Chooses an option for each step, so that the whole call is fastest inside the budgets."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from parcomp.cost.estimate import Memory, Timeline
from parcomp.cost.job import Job
from parcomp.cost.memory import follow, resident
from parcomp.cost.simulate import simulate
from parcomp.ir.program import Program, Segment
from parcomp.ir.schedule import Schedule
from parcomp.passes.place import Changes, Recipe, policies
from parcomp.passes.schedule import ordered_tasks, unchecked_schedule
from parcomp.placement.head import with_each_chunk
from parcomp.placement.integer import GRAINS, IntegerProgram
from parcomp.placement.options import Kind, Offloading, Option, options, placed
from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size
from parcomp.runtime.pinned import BLOCK

# The planner aims at this share of the budget, and leaves the rest to the allocator's fragmentation.
AIM = 0.97
_MOST_VARIANTS = 3
_ROUNDS = 6
_LITTLE_WAITING = 0.01  # of a step


@dataclass(frozen=True)
class Placed:
    recipe: Recipe
    program: Program
    plan: Plan
    memory: Memory  # its peaks alone
    budgets: tuple[float, float]  # on the device, and on the host

    @functools.cached_property
    def schedule(self) -> Schedule:
        return unchecked_schedule(self.program, self.plan)

    @property
    def has_headroom(self) -> bool:
        return self.fits and self.memory.peak <= AIM * self.budgets[0]

    @property
    def excess(self) -> tuple[float, float]:
        return self.memory.peak - self.budgets[0], self.memory.host_peak - self.budgets[1]

    @property
    def fits(self) -> bool:
        return max(self.excess) <= 0

    def shortfall(self) -> str:
        """Sentences on what is over its budget, and by how much."""
        memory, (device, host) = self.memory, self.budgets
        sides = (
            (f"at {memory.peak_at}", memory.at_peak, "memory", device),
            ("on the host", memory.host, "host_memory", host),
        )
        return " ".join(
            f"A rank needs {spelled_size(sum(used.values()))} {where} "
            f"({', '.join(f'{name} {spelled_size(n)}' for name, n in used.items() if n)}), which is "
            f"{spelled_size(sum(used.values()) - budget)} over its {field} of {spelled_size(budget)}."
            for where, used, field, budget in sides
            if sum(used.values()) > budget
        )


def must_offload(plan: Plan) -> bool:
    return plan.offload in ("activations", "all")


def place(program: Program, job: Job, budgets: tuple[float, float]) -> Placed:
    """The fastest placement that fits, or else the one that comes nearest. The program is differentiated."""
    return Placements(program, job, budgets).best(job)[0]


class Placements:
    """The best placements with and without copies to the host, under any kind of collectives."""

    def __init__(self, program: Program, job: Job, budgets: tuple[float, float]) -> None:
        self._mixed = functools.cache(lambda offloading: _Mixer(program, job, budgets, offloading).best())
        self._roomy: Placed | None = None
        if not must_offload(job.plan):
            usual = zip(program.steps, policies(program, job.plan.recompute), strict=True)
            roomy = _placed(program, [placed(s.segment, x, Changes()) for s, x in usual], (), job, budgets)
            self._roomy = roomy if roomy.has_headroom or not any(program.reached) else None

    def best(self, job: Job) -> tuple[Placed, Timeline | None]:
        """With its timeline, where choosing it took one."""
        if self._roomy is not None:
            return self._roomy, None
        if job.plan.offload != "auto":
            return self._mixed(Offloading.MUST if must_offload(job.plan) else Offloading.NEVER), None
        copying = self._mixed(Offloading.MAY)
        if not any(changes.offloaded for changes in copying.recipe):
            return copying, None
        if not copying.has_headroom:
            return min(self._mixed(Offloading.NEVER), copying, key=lambda x: max(*x.excess, 0)), None
        # Only the whole schedule shows what copies take from collectives on the same links.
        timed = [(copying, simulate(copying.schedule, job))]
        waits = timed[0][1].exposed_comm_s > _LITTLE_WAITING * timed[0][1].step_s
        if waits and (plain := self._mixed(Offloading.NEVER)).has_headroom:
            timed.insert(0, (plain, simulate(plain.schedule, job)))
        return min(timed, key=lambda x: x[1].step_s)


def _placed(
    program: Program, segments: list[Segment], recipe: Recipe, job: Job, budgets: tuple[float, float]
) -> Placed:
    steps = tuple(replace(s, segment=x) for s, x in zip(program.steps, segments, strict=True))
    program = replace(program, steps=steps)
    memory = follow(program, ordered_tasks(program, job.plan, whole_steps=True), job)
    return Placed(recipe, program, job.plan, replace(memory, during={}), budgets)


def _floor(number: float) -> float:
    return number if number == math.inf else math.floor(number)


def _kinds(program: Program, plan: Plan, offloading: Offloading) -> list[Kind]:
    readers = Counter(value for step in program.steps for value in step.inputs)
    readers.update((*program.inputs, *program.outputs))
    kinds = []
    for index, (step, policy) in enumerate(
        zip(program.steps, policies(program, plan.recompute), strict=True)
    ):
        # The last steps' values would have to come back before they had left.
        has_time = index + plan.offload_horizon < len(program.steps) and step.layer is not None
        own = tuple(position for position, value in enumerate(step.inputs) if readers[value] == 1)
        kinds.append(Kind(policy, offloading if has_time else Offloading.NEVER, own))
    return kinds


class _Mixer:
    """An integer program bounds the bytes that are kept. The memory model then says what the peak really is,
    and the bound is corrected until that meets the budget.
    """

    def __init__(
        self, program: Program, job: Job, budgets: tuple[float, float], offloading: Offloading
    ) -> None:
        self._program, self._job, self._budgets = program, job, budgets
        groups: dict[tuple[Segment, Kind], list[int]] = defaultdict(list)
        for index, kind in enumerate(_kinds(program, job.plan, offloading)):
            groups[program.steps[index].segment, kind].append(index)
        self._groups = [(steps, self._options(*key, steps)) for key, steps in groups.items()]
        room = (budgets[1] - resident(program.storage, job.plan)[1].total()) / math.ceil(job.awaiting)
        self._host_room = _floor(room / BLOCK) * BLOCK
        self._seen: dict[Recipe, Placed] = {}

    def _options(self, segment: Segment, kind: Kind, steps: list[int]) -> list[Option]:
        found = options(segment, kind, self._job)
        if steps == [len(self._program.steps) - 1] and len(self._program.steps) > 1:
            return with_each_chunk(segment, kind.policy, found[0], self._job)  # Its backward follows at once.
        if kind.offloading is Offloading.MAY:  # for when the host is full
            found = found + options(segment, kind._replace(offloading=Offloading.NEVER), self._job)
        return list({option.changes: option for option in found}.values())

    def best(self) -> Placed:
        """The loss's chunks spare nothing where the peak is elsewhere, so faster ones are tried last."""
        found, (steps, heads) = self._search(), self._groups[-1]
        if len(steps) > 1 or not any(x.changes.chunk_bytes for x in heads):
            return found
        others = [step.segment for step in found.program.steps[:-1]]
        for head in sorted(heads, key=lambda x: x.seconds):
            if head.changes == found.recipe[-1]:
                break
            recipe = *found.recipe[:-1], head.changes
            faster = _placed(self._program, [*others, head.segment], recipe, self._job, self._budgets)
            if faster.memory.peak <= max(found.memory.peak, AIM * self._budgets[0]):
                return faster
        return found

    def _search(self) -> Placed:
        budget = self._budgets[0]
        fastest = {index: found[0] for steps, found in self._groups for index in steps}
        most, over = self._evaluate([fastest[index] for index in sorted(fastest)])
        if over.excess[1] > 0:
            most, over = self._evaluate(self._choose(math.inf))
        if over.memory.peak <= AIM * budget:
            return over
        least, best = self._evaluate(self._choose(None))
        if best.memory.peak > budget:
            return min(over, best, key=lambda x: x.memory.peak)
        target = AIM * budget if best.memory.peak <= AIM * budget else budget
        if over.memory.peak <= target:
            return over
        times = self._job.in_flight.microbatches if self._job.in_flight else 1  # that a kept byte counts
        low, high, room = float(least), float(most), most - (over.memory.peak - target) / times
        for _ in range(_ROUNDS):
            room = room if low < room < high else (low + high) / 2
            kept, found = self._evaluate(self._choose(room))
            if found.memory.peak > target:
                high = kept
            elif found is best or target - found.memory.peak < budget * 1e-3:
                return found
            else:
                low, best = room, found
            room = kept + (target - found.memory.peak) / times
            if found is best and room <= low:
                break
        return best

    def _choose(self, room: float | None) -> list[Option]:
        """The fastest options that keep at most `room` bytes, or the leanest where that is None."""
        program = IntegerProgram()
        offers: dict[tuple[int, int], Option] = {}
        for group, (steps, found) in enumerate(self._groups):
            names = [(group, index) for index in range(len(found))]
            offers |= dict(zip(names, found, strict=True))
            for name in names:
                program.add(name, most=len(steps))
                program.add(("used", name))
                program.require({name: 1, ("used", name): -len(steps)}, most=0)
            program.require(dict.fromkeys(names, 1), least=len(steps), most=len(steps))
            program.require({("used", name): 1 for name in names}, most=_MOST_VARIANTS)
        unit = max(max(x.kept, x.offloaded, 1) for x in offers.values()) / GRAINS
        slowest = max(x.seconds for x in offers.values()) or 1.0
        kept = {name: round(x.kept / unit) for name, x in offers.items()}
        program.require(kept, most=math.inf if room is None else _floor(room / unit))
        copied = {name: math.ceil(x.offloaded / unit) for name, x in offers.items()}
        least = sum(len(x) * math.ceil(min(y.offloaded for y in found) / unit) for x, found in self._groups)
        program.require(copied, most=max(least, _floor(self._host_room / unit)))
        # Only what the options of a group differ by, or the solver's relative gap would swallow it.
        fastest = [min(x.seconds for x in found) for _, found in self._groups]
        costs: dict[object, float] = {
            name: (x.seconds - fastest[name[0]]) / slowest for name, x in offers.items()
        }
        if room is None:
            costs = {name: kept[name] / GRAINS + 1e-3 * costs[name] for name in offers}
        # One more variant has to earn its place in the generated code.
        counts = program.minimise(costs | {("used", name): 2e-3 for name in offers})
        if counts is None:
            assert room is not None, "the host has room for the least that must go there"
            return self._choose(None)
        chosen: dict[int, Option] = {}
        for group, (steps, found) in enumerate(self._groups):
            taken = [x for index, x in enumerate(found) for _ in range(counts.get((group, index), 0))]
            # What early steps keep is held the longest, and their copies have the most time.
            chosen.update(zip(steps, sorted(taken, key=lambda x: x.kept), strict=True))
        return [chosen[index] for index in sorted(chosen)]

    def _evaluate(self, chosen: list[Option]) -> tuple[int, Placed]:
        recipe = tuple(option.changes for option in chosen)
        if recipe not in self._seen:
            segments = [option.segment for option in chosen]
            self._seen[recipe] = _placed(self._program, segments, recipe, self._job, self._budgets)
        return sum(option.kept for option in chosen), self._seen[recipe]
