"""The way from a trace to a schedule: the passes, in order."""

from torch import nn

from parcomp.ir.program import Program, Trace
from parcomp.ir.schedule import Schedule
from parcomp.passes.arrange import arrange
from parcomp.passes.differentiate import differentiate
from parcomp.passes.fold import fold_layers
from parcomp.passes.fuse import fuse_operators, fuse_projections
from parcomp.passes.loss import fuse_loss
from parcomp.passes.overlap import overlap_collectives
from parcomp.passes.partition import mark_edges, partition, pins, split_weights
from parcomp.passes.place import place_activations
from parcomp.passes.reuse import reuse_memory
from parcomp.passes.schedule import schedule
from parcomp.passes.simplify import simplify
from parcomp.plan import Plan
from parcomp.runtime.storage import Storage


def prepare(trace: Trace, plan: Plan, training: bool) -> Trace:
    """The passes over the whole graph. They need no storage, which is arranged from their result."""
    pins.mark(trace.graph, plan.split or {})
    trace = simplify(trace, fuse=plan.kernels != "torch")
    trace = fuse_loss(trace, drop_logits=training and not plan.keep_logits)
    return trace if plan.tp == 1 else mark_edges(trace)


def store(model: nn.Module, trace: Trace | None, plan: Plan, rank: int) -> Storage:
    """Where one rank keeps its part of each parameter. This is settled once, for all call signatures."""
    assert isinstance(plan.shard, int) and isinstance(plan.tp, int)
    unsplit = arrange(model, trace, plan.shard, plan.tp)
    if trace is None or plan.tp == 1:
        return unsplit
    return arrange(
        model, trace, plan.shard, plan.tp, rank % plan.tp, split_weights(_fused(trace, unsplit, plan))
    )


def lower(trace: Trace, storage: Storage, plan: Plan) -> Schedule:
    """The passes over segments. The plan is a resolved one."""
    assert isinstance(plan.shard, int)
    program = partition(_fused(trace, storage, plan))
    program = fuse_projections(program) if plan.kernels != "torch" else program
    program = differentiate(program)
    program = place_activations(program, plan.recompute)
    program = overlap_collectives(program)
    program = reuse_memory(program)
    return schedule(program, plan.shard)


def _fused(trace: Trace, storage: Storage, plan: Plan) -> Program:
    return fuse_operators(fold_layers(trace, storage), everything=plan.kernels != "torch")
