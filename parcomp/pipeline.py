"""The way from a trace to a schedule: the passes, in order."""

from parcomp.ir.program import Trace
from parcomp.ir.schedule import Schedule
from parcomp.passes.differentiate import differentiate
from parcomp.passes.fold import fold_layers
from parcomp.passes.fuse import fuse_operators
from parcomp.passes.loss import fuse_loss
from parcomp.passes.place import place_activations
from parcomp.passes.reuse import reuse_memory
from parcomp.passes.schedule import schedule
from parcomp.passes.simplify import simplify
from parcomp.plan import Plan
from parcomp.runtime.storage import Storage


def prepare(trace: Trace, plan: Plan, training: bool) -> Trace:
    """The passes over the whole graph. They need no storage, which is arranged from their result."""
    trace = simplify(trace, fuse=plan.kernels != "torch")
    return fuse_loss(trace, drop_logits=training and not plan.keep_logits)


def lower(trace: Trace, storage: Storage, plan: Plan) -> Schedule:
    """The passes over segments. The plan is a resolved one."""
    assert isinstance(plan.shard, int)
    program = fold_layers(trace, storage)
    program = fuse_operators(program, everything=plan.kernels != "torch")
    program = differentiate(program)
    program = place_activations(program, plan.recompute)
    program = reuse_memory(program)
    return schedule(program, plan.shard)
