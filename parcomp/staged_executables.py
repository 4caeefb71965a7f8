"""The programs of one call signature under a pipeline: those of this rank's stages."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from parcomp import pipeline
from parcomp.cache.code import filed
from parcomp.codegen.module import load
from parcomp.codegen.spans import span_names
from parcomp.codegen.stages import emit_stages, numbers
from parcomp.cost.estimate import Estimate
from parcomp.cost.job import Job
from parcomp.executables import Executables, Run, shared_by
from parcomp.ir import digests
from parcomp.ir.program import Program, Source, Trace, Value, differentiable
from parcomp.ir.schedule import Action, Phase, Schedule
from parcomp.ir.stages import Staged
from parcomp.passes.place import Recipe
from parcomp.passes.silence import silence
from parcomp.passes.stages.cut import part, results_of, stage_of_steps
from parcomp.passes.stages.microbatches import split_batch
from parcomp.placement.mix import Placed
from parcomp.placement.pipelined import price_pipeline
from parcomp.placement.stages import Pieces
from parcomp.plan.resolution import settled
from parcomp.runtime.relay import Result, Stage, Wiring
from parcomp.runtime.staged_call import StagedExecutable
from parcomp.target import Target

_MOST_COUNTED = 1024


class StagedExecutables(Executables):
    def __init__(self, trace: Trace, target: Target, title: str, balanced: Pieces | None = None) -> None:
        """`balanced` is given for the trace by which `compile` balanced the stages."""
        plan, world = target.plan, target.world
        self._batches = balanced.batches if balanced else split_batch(trace, settled(plan.tp))
        self._place = world.rank * settled(plan.pp) // world.size
        super().__init__(self._batches.body, target, title, balanced.program if balanced else None)
        stage_of_steps(self.program)  # Refuses a call that the stages cannot serve.
        if self._batches.is_hindered and plan.microbatches != 1:
            warnings.warn(
                f"this call runs as one microbatch, a stage at a time, since {self._batches.obstacle}.",
                stacklevel=2,
            )
        self._digest = digests.of_trace(trace)
        self._pieces = Pieces(self._batches, self._lead)
        self._count = functools.lru_cache(_MOST_COUNTED)(self._count_for)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self._batches.sources

    def estimate(self, run: Run, accumulate: int) -> Estimate:
        return self._estimate(self._job(run.sizes, accumulate))

    def _estimate(self, job: Job) -> Estimate:
        return price_pipeline(self._pieces, job, self._budgets).estimate(self._place)

    def _placed(self, job: Job) -> Placed | str:
        """Every rank checks every place, so that all refuse a call which one of them cannot hold."""
        pipelined = price_pipeline(self._pieces, job, self._budgets)
        if not (fullest := pipelined.places[pipelined.fullest]).fits:
            return f"In stage {pipelined.fullest}: {fullest.shortfall()}"
        return pipelined.places[self._place]

    def _count_for(self, sizes: tuple[int, ...]) -> int:
        return self._pieces.count(self._job(sizes).sizes, settled(self._target.plan.microbatches))

    def _build(self, recipe: Recipe) -> StagedExecutable:
        plan, device = self._target.plan, self._target.world.device.type
        staged = pipeline.finish_stages(self._batches, self.program, plan, self._place, recipe, self._stages)
        program, number = staged.program, numbers(staged)
        source = emit_stages(staged, self._title, device)
        module = load(source, filed(source))

        @functools.cache
        def for_gradients(given: frozenset[int]) -> Mapping[str, Any]:
            silenced = silence(program, given)
            if not any(step.segment.zeroed for step in silenced.steps):
                return module
            schedules = {n: replace(x, program=part(silenced, [n])) for n, x in staged.schedules.items()}
            text = emit_stages(replace(staged, program=silenced, schedules=schedules), self._title, device)
            return load(text, filed(text))

        def backward(stage: int, given: frozenset[int]) -> Any:
            return for_gradients(given)[f"backward_of_stage_{stage}"]

        stages = {
            n: _stage(x, number, module[f"forward_of_stage_{n}"], functools.partial(backward, n))
            for n, x in staged.schedules.items()
        }
        if self._folder and self._stages is not None:
            self._dump(source, self._estimate(self._job(self._latest)))
        own = part(program, list(staged.schedules))
        return StagedExecutable(
            source,
            module.get("before_microbatches", lambda *_: []),
            module.get("after_microbatches", lambda *given: list(given[: len(program.outputs)])),
            _wiring(staged, stages, module["types"]),
            self._count,
            self._pieces.backward,
            reached_parameters=tuple(
                frozenset(x for x in ends if isinstance(x, str)) for ends in program.reached
            ),
            reached_inputs=tuple(
                frozenset(number[x] for x in ends if isinstance(x, Value)) for ends in program.reached
            ),
            differentiable=differentiable(program),
            updated=tuple(number[target] for target, _ in program.updates),
            shared=shared_by(own, self._digest, self.sources, program),
        )


def _stage(
    schedule: Schedule, number: Mapping[Value, int], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Stage:
    program: Program = schedule.program
    gathers = [(x.phase, x.fills) for x in schedule.tasks if x.action is Action.GATHER and x.fills]
    return Stage(
        forward,
        backward,
        inputs=tuple(number[x] for x in program.inputs),
        outputs=tuple(number[x] for x in program.outputs),
        seeded=tuple(
            number[x] for x, has in zip(program.outputs, differentiable(program), strict=True) if has
        ),
        spans=tuple(span_names(schedule, phase) for phase in Phase),
        gathers=tuple([(x.unit, x.turn) for at, x in gathers if at is phase] for phase in Phase),
        offloads=schedule.offloads,
    )


def _wiring(staged: Staged, stages: Mapping[int, Stage], types: Callable[..., Any]) -> Wiring:
    program, batches, number = staged.program, staged.batches, numbers(staged)
    maker = {
        x: stage for step, stage in zip(program.steps, staged.stage_of, strict=True) for x in step.outputs
    }
    results = results_of(program)
    joins = batches.joins or [None] * len(results)
    symbols = list(program.symbols.free())
    return Wiring(
        stages,
        onward=tuple(tuple(number[x] for x in values) for values in staged.onward),
        back=tuple(tuple(number[x] for x in values) for values in staged.back),
        results=tuple(Result(number[x], maker[x], dim) for x, dim in zip(results, joins, strict=True)),
        cuts=tuple(map(batches.cuts.get, (*batches.sources, *batches.early))),
        batch=None if batches.batch is None else symbols.index(batches.batch.value.node.expr),
        types=types,
    )
