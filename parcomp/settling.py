"""From the plan that `compile` was given to the one that runs. Rank 0 chooses, and the others follow."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from parcomp import pipeline
from parcomp.cost.job import Job
from parcomp.errors import PlanError
from parcomp.example import Arguments, Example, declares_sizes, fitted, resized, trace_example
from parcomp.passes.context import check_sequence
from parcomp.passes.partition import attention_heads, pins
from parcomp.passes.stages.microbatches import split_batch
from parcomp.placement.stages import Pieces, staged
from parcomp.plan import Plan
from parcomp.plan.fields import AXES
from parcomp.plan.resolution import settled
from parcomp.planner.advice import refusal
from parcomp.planner.search import best
from parcomp.planner.study import Study, awaits_training
from parcomp.runtime.collectives import broadcast_from_first
from parcomp.runtime.mesh import World
from parcomp.runtime.nodes import tiling
from parcomp.runtime.storage import Storage
from parcomp.target import Target, machine_at_hand
from parcomp.trace.signature import Call
from parcomp.tracing import compiling

# What the planner chooses, which rank 0 broadcasts as whole numbers: a word by its position, and 0 for none.
_NUMBERS = (
    *("shard", *AXES, "microbatches"),
    *("keep_gathered", "prefetch", "gradient_buffers", "batch", "accumulate"),
)
_WORDS = {"collectives": ("flat", "hierarchical"), "cp_attention": ("auto", "heads", "gather")}
# Where nothing says how long the sequences will be, stages are balanced for this length.
_USUAL_LENGTH = 2048


class Settling:
    """Only `hear_from_first_rank` communicates, so a rank that fails in the rest can tell the others."""

    def __init__(self, model: nn.Module, asked: Plan, example: Arguments | None, world: World) -> None:
        self._model, self._asked, self._example, self._world = model, asked, example, world
        self._machine = machine_at_hand(asked, world)
        self._has_open_axes = any(getattr(asked, axis) == "auto" for axis in AXES)
        pins.check_names(model, asked.split or {})
        self._traced = trace_example(model, example, asked, self._machine, world.device)
        self._has_sizes = self._traced is not None and (example is not None or declares_sizes(asked))
        self._chosen = [0] * (len(_NUMBERS) + len(_WORDS))
        if self._traced and self._has_sizes and world.rank == 0 and self._needs_planning():
            if awaits_training(model):
                study = Study.of(model, asked, example, self._machine)
            else:
                study = Study(model, self._traced, self._machine)
            outcome = best(study, asked)
            if not outcome.fits:
                raise refusal(study, asked, outcome)
            numbers = (n if isinstance(n := getattr(outcome.plan, field), int) else 0 for field in _NUMBERS)
            self._chosen = [*numbers, *(x.index(getattr(outcome.plan, field)) for field, x in _WORDS.items())]

    def _needs_planning(self) -> bool:
        """CPU ranks with no budget and no cluster have only their degrees to choose."""
        asked, machine = self._asked, self._machine
        has_degrees = machine.world > 1 and asked.shard == "auto"
        has_degrees = has_degrees or self._has_open_axes
        return has_degrees or min(machine.budgets(asked)) < math.inf

    def hear_from_first_rank(self) -> None:
        chosen = torch.tensor(self._chosen, device=self._world.device)
        broadcast_from_first(chosen, self._world.group)
        self._chosen = chosen.tolist()

    def finish(self) -> tuple[Target, Example | None, Pieces | None]:
        """Checks the plan against the machine, and against what the trace shows of the model.

        Under a pipeline, it also returns the example's program in its stages.
        """
        model, machine, world, traced = self._model, self._machine, self._world, self._traced
        plan = machine.resolve(self._with_choices(), heads=attention_heads(traced.trace) if traced else None)
        if plan.collectives == "hierarchical":
            tiling(world.size, settled(plan.shard), settled(plan.tp), machine.node)
        if self._has_open_axes:
            # Trying each degree has left its assumptions in rank 0's trace.
            chosen = replace(self._asked, tp=plan.tp, cp=plan.cp, ep=plan.ep, pp=plan.pp)
            traced = trace_example(model, self._example, chosen, machine, world.device)
        if traced:
            traced = fitted(model, traced, self.planned_call(traced, plan), plan, world.device)
        trace = traced.trace if traced else None
        with compiling(world.device):
            if trace:
                check_sequence(trace, settled(plan.cp))
            lead = storage = pipeline.store(model, trace, plan, world.rank)
        if storage.tp_rank:
            lead = pipeline.rearrange(model, trace, storage, plan)
        plan = machine.resolve(plan, layers=len(storage.layers))
        balanced = self._in_stages(traced, plan, lead) if traced and plan.pp != 1 else None
        if balanced:
            lead = balanced.program.storage
            storage = replace(storage, stages=lead.stages, pp=lead.pp)
        return Target(plan, machine, world, storage, lead), traced, balanced

    def _in_stages(self, traced: Example, plan: Plan, lead: Storage) -> Pieces:
        """Every rank balances the first tensor-parallel rank's program, and so comes to the same stages."""
        with compiling(self._world.device):
            batches = split_batch(traced.trace, settled(plan.tp))
            if batches.is_hindered and self._asked.microbatches not in ("auto", 1):
                raise PlanError(
                    f"microbatches={plan.microbatches} might change the result, since {batches.obstacle}. "
                    "Use microbatches=1, which runs one stage at a time, or pp=1."
                )
            program = pipeline.derive(batches.body, lead, plan)
        call = resized(traced, plan.batch, plan.seq_len or (None if self._has_sizes else _USUAL_LENGTH))
        sizes = traced.trace.symbols.domain(traced.call.shapes).sizes(call.shapes)
        job = Job(plan, self._machine.cluster, self._machine.world, sizes)
        return staged(batches, program, job)

    def planned_call(self, traced: Example, plan: Plan) -> Call:
        """The call that `compile` builds a program for, so that the first step finds it ready."""
        is_likely = self._has_sizes and not awaits_training(self._model)
        return resized(traced, plan.batch, plan.seq_len) if is_likely else traced.call

    def _with_choices(self) -> Plan:
        """A field that this rank was given stays, so that ranks with different plans are still found out."""
        asked, given = self._asked, zip((*_NUMBERS, *_WORDS), self._chosen, strict=True)
        chosen: dict[str, Any] = {x: _WORDS[x][n] if x in _WORDS else n for x, n in given}
        if not chosen["shard"]:  # Rank 0 had nothing to plan.
            return asked
        follows = (
            ("batch", "accumulate") if asked.global_tokens and asked.batch is None and chosen["batch"] else ()
        )
        if chosen["pp"] == 1:
            del chosen["microbatches"]
        return replace(
            asked, **{x: n for x, n in chosen.items() if x in follows or getattr(asked, x) == "auto"}
        )
