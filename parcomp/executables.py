"""The programs of one call signature. They differ in what they keep, which depends on a call's sizes."""

import collections
import functools
import hashlib
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sympy

from parcomp import pictures, pipeline
from parcomp.cache.code import filed
from parcomp.codegen.module import emit, function_names, load
from parcomp.codegen.spans import span_names
from parcomp.cost.estimate import Estimate
from parcomp.cost.job import Job
from parcomp.cost.price import price
from parcomp.errors import PlanError
from parcomp.ir import digests
from parcomp.ir.operators import is_random
from parcomp.ir.program import Kind, Program, Source, Trace, differentiable
from parcomp.ir.replay import replayable_steps
from parcomp.ir.schedule import Phase, Schedule
from parcomp.passes.place import Recipe
from parcomp.passes.silence import silence
from parcomp.placement.mix import Placed, must_offload, place
from parcomp.placement.replay import with_graphs
from parcomp.plan.resolution import call_ranks
from parcomp.runtime.allocator import make_room
from parcomp.runtime.call import Executable
from parcomp.runtime.capture import can_capture
from parcomp.runtime.recording import Replayable
from parcomp.runtime.sameness import Shared
from parcomp.runtime.staged_call import StagedExecutable
from parcomp.target import Target

# A size is planned for as the next number with so many leading bits, so that lengths which vary share plans.
_SIZE_BITS = 4
_MOST_KEPT = 64
_DUMP_VARIABLE = "PARCOMP_DUMP_DIR"

AnyExecutable = Executable | StagedExecutable


class Run(NamedTuple):
    """What one call ran."""

    executables: "Executables"
    forward: Callable[..., Any]  # stands for its executable, which has no hash
    sizes: tuple[int, ...]
    replayed: bool  # whether its layers were CUDA graphs


class Executables:
    def __init__(self, trace: Trace, target: Target, title: str, lead: Program | None = None) -> None:
        """`lead` is the trace's program on the first tensor-parallel rank, where that is derived already."""
        self._target, self._title = target, title
        plan = target.plan
        self._folder = os.environ.get(_DUMP_VARIABLE) if target.world.rank == 0 else None
        self._stages = pictures.Stages() if self._folder else None
        if lead is None or target.storage.tp_rank or self._folder:  # A dump has to see the passes run.
            self.program = pipeline.derive(trace, target.storage, plan, self._stages)
        else:
            self.program = lead
        self._budgets = target.machine.budgets(plan)
        is_limited = min(self._budgets) < math.inf or must_offload(plan)
        self._has_choices = is_limited and any(self.program.reached)
        self._lead = self.program
        if self._has_choices and target.storage.tp_rank:
            self._lead = lead or pipeline.derive(trace, target.lead, plan)
        self._digest = digests.of_trace(trace) if self.program.groups else 0
        limits = {"batch": plan.batch, "seq": plan.seq_len}
        self._limits = {symbol: limits.get(d.name) for symbol, d in trace.symbols.free().items()}
        self._latest: tuple[int, ...] = ()
        self._roomy: list[tuple[int, ...]] = []  # whether gradients were there, and sizes, with no change
        self._recipe = functools.lru_cache(16 * _MOST_KEPT)(self._plan_for)
        self._schedules: WeakKeyDictionary[Callable[..., Any], Schedule] = WeakKeyDictionary()
        self._with_room: Executable | None = None
        self._replayable = functools.lru_cache(_MOST_KEPT)(self._find_replayable)
        self._executable = functools.lru_cache(_MOST_KEPT)(self._build)

    @property
    def sources(self) -> tuple[Source, ...]:
        """Of the tensors that an executable takes."""
        return tuple(value.source for value in self.program.inputs if value.source)

    def at(self, sizes: Mapping[sympy.Symbol, int], has_gradients: bool = False) -> AnyExecutable:
        """The choice follows from the arguments alone, so ranks that share a call make the same one."""
        self._latest = exact = tuple(sizes[symbol] for symbol in self._limits)
        if not self._has_choices:
            return self._executable(())
        rounded = tuple(map(_round_up, exact, self._limits.values()))
        accumulates = has_gradients or self._target.plan.accumulate > 1
        if any(all(map(operator.le, (accumulates, *rounded), known)) for known in self._roomy):
            return self._executable(())
        found = self._recipe(rounded, accumulates)
        found = self._recipe(exact, accumulates) if isinstance(found, str) else found
        if isinstance(found, str):
            raise PlanError(found)
        return self._executable(found)

    def replayable(self, executable: AnyExecutable, sizes: Mapping[sympy.Symbol, int]) -> Replayable | None:
        """What of a program is better run as CUDA graphs: nothing, if it has to save memory."""
        if executable is not self._with_room:
            return None
        return self._replayable(tuple(sizes[symbol] for symbol in self._limits))

    def run_of(self, executable: AnyExecutable, sizes: Mapping[sympy.Symbol, int], replayed: bool) -> Run:
        return Run(self, executable.forward, tuple(sizes[symbol] for symbol in self._limits), replayed)

    def estimate(self, run: Run, accumulate: int) -> Estimate:
        """Of the schedule that a call ran, in a step of so many such calls."""
        schedule, job = self._schedules[run.forward], self._job(run.sizes, accumulate)
        if run.replayed:
            schedule = replace(schedule, replayed=replayable_steps(schedule.program, job.plan))
        return price(schedule, job)

    def _find_replayable(self, sizes: tuple[int, ...]) -> Replayable | None:
        job = self._job(sizes)
        if not can_capture(self._target.world.device) or not any(self.program.reached) or self.program.groups:
            return None
        placed = with_graphs(place(self.program, job, self._budgets), job)
        steps, names = (
            [placed.program.steps[i] for i in placed.schedule.replayed],
            function_names(placed.program),
        )
        functions = frozenset(f"{names[step.segment]}_{phase}" for step in steps for phase in Phase)
        return Replayable(functions, frozenset(x for step in steps for x in step.units)) if steps else None

    def _job(self, sizes: tuple[int, ...], accumulate: int | None = None) -> Job:
        machine, plan = self._target.machine, self._target.plan
        plan = plan if accumulate is None else replace(plan, accumulate=accumulate)
        return Job(plan, machine.cluster, machine.world, dict(zip(self._limits, sizes, strict=True)))

    def _plan_for(self, sizes: tuple[int, ...], accumulates: bool) -> Recipe | str:
        """Or else why there is none."""
        placed = self._placed(self._job(sizes, max(self._target.plan.accumulate, 1 + accumulates)))
        if isinstance(placed, str):
            return self._refusal(sizes, placed)
        make_room(placed.memory.peak, self._budgets[0], self._target.world.device)
        self._roomy += [(accumulates, *sizes)] * (not placed.recipe)
        return placed.recipe

    def _placed(self, job: Job) -> Placed | str:
        """Or else by how much it does not fit."""
        placed = place(self._lead, job, self._budgets)
        return placed if placed.fits else placed.shortfall()

    def _refusal(self, sizes: tuple[int, ...], shortfall: str) -> str:
        call = ", ".join(f"{name}={n}" for name, n in zip(self.program.symbols.names(), sizes, strict=True))
        is_alone = self._target.machine.world == call_ranks(self._target.plan)
        others = " Other ranks wait for this call: make a smaller one in its place, or end the job." * (
            not is_alone
        )
        return (
            f"a call with {call or 'these inputs'} does not fit. {shortfall} Make the call smaller, or "
            f"declare batch, seq_len and accumulate, so that compile plans for them.{others}"
        )

    def _build(self, recipe: Recipe) -> AnyExecutable:
        stages = self._stages
        schedule = pipeline.finish(self.program, self._target.plan, recipe, stages)
        device = self._target.world.device.type
        program = schedule.program
        shared = shared_by(program, self._digest, self.sources, program) if program.groups else None
        executable = _load(schedule, self._title, device, shared)
        self._schedules[executable.forward] = schedule
        self._with_room = self._with_room if recipe else executable
        if self._folder and stages is not None:
            self._dump(executable.source, price(schedule, self._job(self._latest)))
        return executable

    def _dump(self, source: str, estimate: Estimate) -> None:
        assert self._folder and self._stages is not None
        name = f"call-{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        pictures.dump(self._folder, name, self._stages, estimate, source, self._title)


def shared_by(own: Program, trace: int, sources: Sequence[Source], whole: Program) -> Shared:
    """`own` is what this rank runs of the `whole`, and `trace` a digest."""
    given = {i: source for i, source in enumerate(sources) if source.kind is Kind.INPUT}
    counts = collections.Counter(source.name for source in given.values())
    return Shared(
        trace=trace,
        exchanges=digests.of_exchanges(own, "tp"),
        context_exchanges=digests.of_exchanges(own, "cp"),
        arguments={i: x.name + f" (tensor {x.index})" * (counts[x.name] > 1) for i, x in given.items()},
        draws=any(is_random(node) for segment in whole.segments for node in segment.forward),
    )


def _round_up(size: int, limit: int | None) -> int:
    step = 1 << max(0, size.bit_length() - _SIZE_BITS)
    rounded = -(-size // step) * step
    return rounded if limit is None else max(size, min(rounded, limit))


def _load(schedule: Schedule, title: str, device: str, shared: Shared | None) -> Executable:
    program = schedule.program
    source = emit(schedule, title, device)
    module = load(source, filed(source))

    @functools.cache
    def backward(given: frozenset[int]) -> Any:
        partial = silence(program, given)
        if not any(step.segment.zeroed for step in partial.steps):
            return module["backward"]
        silenced = emit(replace(schedule, program=partial), title, device)
        return load(silenced, filed(silenced))["backward"]

    return Executable(
        source,
        module["forward"],
        backward if "backward" in module else None,
        reached_parameters=tuple(
            frozenset(x for x in ends if isinstance(x, str)) for ends in program.reached
        ),
        reached_inputs=tuple(
            frozenset(i for i, x in enumerate(program.inputs) if x in ends) for ends in program.reached
        ),
        differentiable=differentiable(program),
        updated=tuple(program.inputs.index(target) for target, _ in program.updates),
        shared=shared,
        forward_spans=span_names(schedule, Phase.FORWARD),
        backward_spans=span_names(schedule, Phase.BACKWARD),
        offloads=schedule.offloads,
        expert_exchanges=digests.of_experts(schedule) if program.storage.ep > 1 else 0,
    )
