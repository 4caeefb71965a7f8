"""The way from a trace to a schedule: the passes, in order."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from parcomp.ir.program import Program, Trace
from parcomp.ir.schedule import Schedule
from parcomp.ir.stages import Microbatches, Staged
from parcomp.passes.arrange import arrange
from parcomp.passes.context import route_attention, split_sequence
from parcomp.passes.differentiate import differentiate
from parcomp.passes.experts import fuse_experts, has_experts
from parcomp.passes.fold import fold_layers
from parcomp.passes.fuse import fuse_operators, fuse_projections
from parcomp.passes.loss import fuse_loss
from parcomp.passes.overlap import overlap_collectives
from parcomp.passes.partition import mark_edges, partition, pins, split_weights
from parcomp.passes.place import Changes, Recipe, place_activations
from parcomp.passes.reuse import reuse_memory
from parcomp.passes.schedule import schedule
from parcomp.passes.simplify import simplify
from parcomp.passes.stages.cut import accumulating, crossings, part, stage_of_steps
from parcomp.passes.te import hand_to_te
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime.storage import Storage

# Is shown each pass's name and result. The next pass may change those graphs in place.
Watch = Callable[[str, Program], None]


def prepare(trace: Trace, plan: Plan, training: bool) -> Trace:
    """The passes over the whole graph. They need no storage, which is arranged from their result."""
    pins.mark(trace.graph, plan.split or {})
    trace = simplify(trace, fuse=plan.kernels != "torch")
    trace = fuse_loss(trace, drop_logits=training and not plan.keep_logits)
    return trace if plan.tp == 1 else mark_edges(trace)


def store(model: nn.Module, trace: Trace | None, plan: Plan, rank: int) -> Storage:
    """Where one rank keeps its part of each parameter. This is settled once, for all call signatures."""
    assert isinstance(plan.shard, int) and isinstance(plan.tp, int)
    fp8 = plan.precision == "fp8"
    unsplit = arrange(model, trace, plan.shard, plan.tp, fp8=fp8, ep=settled(plan.ep))
    if trace is None or plan.tp == 1:
        return unsplit
    splits = split_weights(_fused(trace, unsplit, plan))
    return arrange(model, trace, plan.shard, plan.tp, rank % plan.tp, splits, fp8, unsplit.ep)


def rearrange(model: nn.Module, trace: Trace | None, storage: Storage, plan: Plan) -> Storage:
    """The same split of the weights as the first tensor-parallel rank stores it, at any shard and ep."""
    splits = {slot.name: slot.split for _, _, slot in storage.slots() if slot.split}
    return arrange(model, trace, settled(plan.shard), storage.tp, 0, splits, storage.fp8, settled(plan.ep))


def derive(trace: Trace, storage: Storage, plan: Plan, watch: Watch | None = None) -> Program:
    """The passes up to differentiation, which depend on neither the call's sizes nor the hardware."""
    cp = settled(plan.cp)
    trace, account = split_sequence(trace, cp) if cp > 1 else (trace, ())
    program = replace(_fused(trace, storage, plan, watch), cp=cp, context=account)
    program = _seen(watch, "partition", partition(program))
    if plan.kernels != "torch" and has_experts(program):
        program = _seen(watch, "experts", fuse_experts(program))
    program = _seen(watch, "merge", fuse_projections(program) if plan.kernels != "torch" else program)
    if cp > 1:
        program = _seen(watch, "context", route_attention(program, plan.cp_attention))
    return _seen(watch, "differentiate", differentiate(program))


def finish(program: Program, plan: Plan, recipe: Recipe = (), watch: Watch | None = None) -> Schedule:
    """The rest, with what the memory planner chose. The plan is a resolved one."""
    return schedule(_placed(program, plan, recipe, watch), plan)


def finish_stages(
    batches: Microbatches,
    program: Program,
    plan: Plan,
    place: int,
    recipe: Recipe = (),
    watch: Watch | None = None,
) -> Staged:
    """The same for one place in a pipeline. The program is the body's, and the recipe is that place's."""
    storage, stage_of = program.storage, stage_of_steps(program)
    own, changes = range(place, len(storage.stages), storage.pp), iter(recipe)
    recipe = tuple(next(changes, Changes()) if stage in own else Changes() for stage in stage_of)
    program = _placed(accumulating(replace(program, storage=storage.held_by(place))), plan, recipe, watch)
    schedules = {stage: schedule(part(program, [stage]), plan) for stage in own}
    onward, back = crossings(program)
    return Staged(batches, program, schedules, tuple(stage_of), tuple(onward), tuple(back))


def lower(trace: Trace, storage: Storage, plan: Plan, watch: Watch | None = None) -> Schedule:
    """All passes over segments, where memory is no limit."""
    return finish(derive(trace, storage, plan, watch), plan, watch=watch)


def _placed(program: Program, plan: Plan, recipe: Recipe, watch: Watch | None) -> Program:
    program = _seen(watch, "place", place_activations(program, plan.recompute, recipe))
    program = _seen(watch, "overlap", overlap_collectives(program))
    program = _seen(watch, "reuse", reuse_memory(program))
    return hand_to_te(program, plan) if plan.kernels == "te" else program


def _fused(trace: Trace, storage: Storage, plan: Plan, watch: Watch | None = None) -> Program:
    program = _seen(watch, "fold", fold_layers(trace, storage))
    return _seen(watch, "fuse", fuse_operators(program, everything=plan.kernels != "torch"))


def _seen(watch: Watch | None, name: str, program: Program) -> Program:
    if watch is not None:
        watch(name, program)
    return program
