"""One traced call of a model, priced under any number of plans. Nothing here needs a GPU or a weight."""

import contextlib
import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from parcomp import pipeline
from parcomp.cache.traces import pricing
from parcomp.codegen.module import emit
from parcomp.codegen.stages import emit_stages
from parcomp.cost.estimate import Estimate
from parcomp.cost.job import Job
from parcomp.cost.price import price
from parcomp.errors import PlanError, TraceError
from parcomp.example import Arguments, Example, fitted, resized, trace_example
from parcomp.ir.program import Program
from parcomp.ir.schedule import Schedule
from parcomp.ir.sizes import Domain
from parcomp.ir.stages import Microbatches, Staged
from parcomp.passes.context import check_sequence
from parcomp.passes.experts import ep_degrees
from parcomp.passes.partition import attention_heads, mark_edges, pins
from parcomp.passes.schedule import schedule
from parcomp.passes.stages.cut import part
from parcomp.passes.stages.microbatches import split_batch
from parcomp.placement.mix import Placements
from parcomp.placement.pipelined import price_pipeline
from parcomp.placement.replay import with_graphs
from parcomp.placement.stages import staged
from parcomp.plan import Plan
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import settled
from parcomp.planner.outcome import Outcome, tokens_in
from parcomp.runtime.nodes import tiling
from parcomp.runtime.storage import Storage
from parcomp.trace.signature import Call
from parcomp.trace.skeleton import skeleton
from parcomp.tracing import compiling, trace_call

_CPU = torch.device("cpu")


def awaits_training(model: nn.Module) -> bool:
    return not model.training and any(p.requires_grad for p in model.parameters())


class _Derived(NamedTuple):
    example: Example
    program: Program  # of the first tensor-parallel rank
    domain: Domain
    batches: Microbatches | None  # in a pipeline, whose body the program is


def _splitting(plan: Plan) -> tuple[object, ...]:
    """The fields that the passes up to differentiation read, beyond those that the trace depends on."""
    return plan.tp, plan.cp, plan.ep, plan.cp_attention if plan.cp != 1 else "auto", plan.pp != 1


def _experts_end(storage: Storage) -> list[tuple[int, int]]:
    """Their padding depends on the shard degree, and moves the weights that follow them."""
    return [(unit.trained.experts, unit.frozen.experts) for unit in storage.units]


class Study:
    """Plans may differ in anything but what a trace depends on: precision, kernels, keep_logits and split.

    Its traces may be stale ones from the cache, so only plans and prices may pass from here to training.
    """

    def __init__(self, model: nn.Module, example: Example, machine: Machine) -> None:
        self.model, self.example, self.machine = model, example, machine
        self.heads, self.ep_degrees = attention_heads(example.trace), ep_degrees(example.trace)
        self._derived: dict[tuple[object, ...], list[_Derived]] = {}
        self._first: dict[int, _Derived] = {}  # for each tp, the one that settled how weights are split
        self._storages: dict[tuple[object, ...], Storage] = {}
        self._placements: dict[tuple[str, Machine], Placements] = {}
        self._outcomes: dict[tuple[str, Machine], Outcome] = {}

    @classmethod
    def offline(cls, model: nn.Module, plan: Plan, example: Arguments | None = None) -> "Study":
        """On the cluster that the plan describes. The model is left as it was."""
        pins.check_names(model, plan.split or {})
        with torch.inference_mode(False), torch.enable_grad():
            return cls.of(model, plan, example, Machine.described(plan))

    @classmethod
    def of(cls, model: nn.Module, plan: Plan, example: Arguments | None, machine: Machine) -> "Study":
        """Of a training call, also for a model in eval mode, which is how `from_pretrained` leaves it."""
        if awaits_training(model):
            twin = skeleton(
                model, lambda tensor, _: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            )
            with contextlib.suppress(TraceError):  # Then it can only be trained in eval mode.
                return cls._tracing(twin.train(), plan, example, machine)
        return cls._tracing(model, plan, example, machine)

    @classmethod
    def _tracing(cls, model: nn.Module, plan: Plan, example: Arguments | None, machine: Machine) -> "Study":
        with pricing():
            traced = trace_example(model, example, plan, machine, _CPU)
        if traced is None:
            raise PlanError(
                "a plan is priced for a call, and parcomp knows none of this model. Pass example=."
            )
        return cls(model, traced, machine)

    def on(self, machine: Machine) -> "Study":
        """The same study on other ranks. They share all that has been worked out."""
        other = copy.copy(self)
        other.machine = machine
        return other

    def price(self, plan: Plan) -> Outcome:
        """`auto` takes its value without sizes here, but for `recompute` and `offload`. See `search`."""
        machine = self.machine
        plan = machine.resolve(plan, heads=self.heads)
        if (key := (repr(plan), machine)) not in self._outcomes:
            if plan.collectives == "hierarchical":
                tiling(machine.world, settled(plan.shard), settled(plan.tp), machine.node)
            call = resized(self.example, plan.batch, plan.seq_len)
            found = self._derive(plan)
            program = replace(found.program, storage=self._storage(plan))
            plan = machine.resolve(plan, layers=len(program.storage.layers))
            job = Job(plan, machine.cluster, machine.world, found.domain.sizes(call.shapes))
            if found.batches is not None:
                pipelined = price_pipeline(staged(found.batches, program, job), job, machine.budgets(plan))
                self._outcomes[key] = Outcome(job, pipelined.places[0], call, None, pipelined).at(
                    pipelined.fullest
                )
                return self._outcomes[key]
            if (common := (repr(replace(plan, collectives="auto")), machine)) not in self._placements:
                self._placements[common] = Placements(program, job, machine.budgets(plan))
            placed, timeline = self._placements[common].best(job)
            self._outcomes[key] = Outcome(
                job, with_graphs(placed, job) if machine.on_gpu else placed, call, timeline
            )
        return self._outcomes[key]

    def length(self, plan: Plan) -> int:
        """Of the sequences in the call that is priced, or 1 where it has none."""
        call = resized(self.example, None, plan.seq_len)
        return tokens_in(call) // call.tensors[call.main].shape[0] if call.main is not None else 1

    def storage(self, plan: Plan) -> Storage:
        """The first rank's, under a resolved plan."""
        if settled(plan.tp) not in self._first:
            self._derive(plan)
        return self._storage(plan)

    def schedule(self, outcome: Outcome, watch: pipeline.Watch | None = None) -> Schedule:
        """An outcome taken through all the passes and checked, as `compile` takes it."""
        if outcome.pipelined:
            stages = self.stages(outcome, outcome.place, watch)
            return schedule(part(stages.program, list(stages.schedules)), outcome.plan)
        found, storage = self._derive(outcome.plan), outcome.storage
        with compiling(_CPU):
            program = pipeline.derive(found.example.trace, storage, outcome.plan, watch) if watch else None
        program = program or replace(found.program, storage=storage)
        finished = pipeline.finish(program, outcome.plan, outcome.placed.recipe, watch)
        return replace(finished, replayed=outcome.placed.schedule.replayed)

    def stages(self, outcome: Outcome, place: int, watch: pipeline.Watch | None = None) -> Staged:
        """The same for one place in an outcome's pipeline."""
        assert outcome.pipelined is not None
        plan, pieces = outcome.plan, outcome.pipelined.pieces
        with compiling(_CPU):
            program = pipeline.derive(pieces.batches.body, outcome.storage, plan, watch) if watch else None
        recipe = outcome.pipelined.places[place].recipe
        return pipeline.finish_stages(pieces.batches, program or pieces.program, plan, place, recipe, watch)

    def source(self, outcome: Outcome, title: str, device_type: str) -> str:
        """The module that rank 0 would run."""
        if outcome.pipelined:
            return emit_stages(self.stages(outcome, 0), title, device_type)
        return emit(self.schedule(outcome), title, device_type)

    def finished(
        self, outcome: Outcome, title: str, watch: pipeline.Watch | None = None
    ) -> tuple[Estimate, str]:
        """The estimate of `schedule`, and the `source` for a GPU. `watch` sees the passes run once."""
        finished = self.schedule(outcome, watch)
        if outcome.pipelined:
            return outcome.estimate, self.source(outcome, title, "cuda")
        return price(finished, outcome.job), emit(finished, title, "cuda")

    def _storage(self, plan: Plan) -> Storage:
        if (key := (plan.tp, plan.shard, plan.ep)) not in self._storages:
            first = self._first[settled(plan.tp)]
            self._storages[key] = pipeline.rearrange(
                self.model, first.example.trace, first.program.storage, plan
            )
        return self._storages[key]

    def _derive(self, plan: Plan) -> _Derived:
        # Models spare a broadcast for a batch of 1, which changes no price and is not worth another trace.
        given = self.example.call
        least = min(2, given.tensors[given.main].shape[0]) if given.main is not None else 1
        call = resized(self.example, plan.batch and max(plan.batch, least), plan.seq_len)
        known, first = self._derived.setdefault(_splitting(plan), []), self._first.get(settled(plan.tp))
        for found in known:
            is_alike = plan.ep == 1 or _experts_end(found.program.storage) == _experts_end(
                self._storage(plan)
            )
            if is_alike and found.domain.holds(call.shapes):
                return found
        with torch.enable_grad(), compiling(_CPU), pricing():
            for is_last_resort in (False, True):
                example = self._traced(plan, call, anew=is_last_resort)
                check_sequence(example.trace, settled(plan.cp))
                storage = self._storage(plan) if first else pipeline.store(self.model, example.trace, plan, 0)
                batches = split_batch(example.trace, settled(plan.tp)) if plan.pp != 1 else None
                program = pipeline.derive(batches.body if batches else example.trace, storage, plan)
                domain = example.trace.symbols.domain(example.call.shapes)
                found = _Derived(example, program, domain, batches)
                # The passes can assume more than the trace did, such as that a small call stays small.
                if found.domain.holds(call.shapes):
                    break
        if first is None:
            self._first[settled(plan.tp)] = found
            self._storages[plan.tp, plan.shard, plan.ep] = storage
        known.append(found)
        return found

    def _traced(self, plan: Plan, call: Call, anew: bool) -> Example:
        example = self.example
        if anew or (example.is_split and plan.tp == 1):
            return Example(call, *trace_call(self.model, call, plan, _CPU), is_split=plan.tp != 1)
        if plan.tp != 1 and not example.is_split:
            trace = mark_edges(replace(example.trace, graph=copy.deepcopy(example.trace.graph)))
            example = example._replace(trace=trace, is_split=True)
        return fitted(self.model, example, call, plan, _CPU)
