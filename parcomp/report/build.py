"""Puts a report together."""

import math
from dataclasses import replace

from torch import nn

from parcomp.example import Arguments
from parcomp.plan import Plan
from parcomp.plan.budgets import spelled_size
from parcomp.plan.resolution import call_ranks, settled
from parcomp.planner.advice import advise
from parcomp.planner.outcome import Outcome
from parcomp.report.activations import segments
from parcomp.report.buffers import largest_buffers
from parcomp.report.collectives import collectives
from parcomp.report.data import Report, Suggestion, Weight
from parcomp.report.inquiry import Inquiry, inquire
from parcomp.report.naming import name_segments
from parcomp.runtime.storage import expert_shard


def explain(model: nn.Module, plan: Plan | None = None, *, example: Arguments | None = None) -> Report:
    """Predicts a training step on the plan's `cluster` and `nodes`, with no GPU, weights or process group.

    `example` is as for `compile`. A plan that does not fit is reported, not refused. The model is left as
    it was.
    """
    inquiry = inquire(model, Plan() if plan is None else plan, example)
    return report_on(inquiry, inquiry.outcome)


def report_on(inquiry: Inquiry, outcome: Outcome, with_advice: bool = True) -> Report:
    plan, timeline, memory, job = outcome.plan, outcome.timeline, outcome.placed.memory, outcome.job
    program, parameters = outcome.placed.program, list(inquiry.model.parameters())
    named, calls = name_segments(program), plan.accumulate
    tflops = calls * timeline.model_flops / timeline.step_s / 1e12
    return Report(
        architecture=type(inquiry.model).__name__,
        parameters=sum(p.numel() for p in parameters),
        trained_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        plan=plan,
        gpu=job.cluster.gpu,
        gpus=job.world,
        nodes=-(-job.world // job.cluster.gpus_per_node),
        inputs=_inputs(outcome),
        fits=outcome.fits,
        peak_bytes=memory.peak,
        budget_bytes=int(outcome.placed.budgets[0]),
        peak_at=memory.peak_at,
        memory=dict(memory.at_peak),
        host_peak_bytes=memory.host_peak,
        host_budget_bytes=int(outcome.placed.budgets[1]),
        host_memory=dict(memory.host),
        buffers=largest_buffers(outcome, named),
        step_s=timeline.step_s,
        compute_s=calls * timeline.compute_s,
        exposed_comm_s=timeline.exposed_comm_s,
        slowdown_s=calls * timeline.slowdown_s,
        launch_s=calls * timeline.issuing_s,
        bubble_s=calls * timeline.bubble_s,
        optimizer_s=timeline.optimizer_s,
        cuda_graph_layers=len(outcome.placed.schedule.replayed),
        tokens_per_step=outcome.tokens * calls * job.world // call_ranks(plan),
        tokens_per_s_per_gpu=outcome.tokens_per_s_per_gpu,
        tflops_per_gpu=tflops,
        mfu=tflops / job.cluster.constants.peak_tflops,
        collectives=collectives(outcome),
        segments=segments(outcome, named),
        weights=_weights(inquiry.model, outcome),
        tensor_parallelism=program.report,
        context_parallelism=program.context,
        expert_parallelism=program.experts,
        pipeline_parallelism=_pipeline(outcome),
        advice=_advice(inquiry, outcome) if with_advice else (),
        notes=inquiry.notes,
    )


def _pipeline(outcome: Outcome) -> tuple[str, ...]:
    if (pipelined := outcome.pipelined) is None:
        return ()
    pieces, peaks = pipelined.pieces, (spelled_size(x.memory.peak) for x in pipelined.places)
    return (
        *pieces.batches.account(pieces.program),
        f"Microbatches in a call: {outcome.timeline.microbatches}.",
        f"The ranks' peaks, from the first stage on, are {', '.join(peaks)}.",
        f"Memory, time and communication are shown for the ranks of stage {outcome.place}.",
    )


def _inputs(outcome: Outcome) -> dict[str, tuple[int, ...]]:
    names = outcome.call.tensor_names
    return {
        name if names.count(name) == 1 else f"{name}[{names[:index].count(name)}]": tuple(shape)
        for index, (name, shape) in enumerate(zip(names, outcome.call.shapes, strict=True))
    }


def _weights(model: nn.Module, outcome: Outcome) -> tuple[Weight, ...]:
    """In the model's order."""
    shard, storage = settled(outcome.plan.shard), outcome.storage
    usual = "bf16" if storage.fp8 else outcome.plan.precision
    found = {
        slot.name: Weight(
            name=slot.name,
            shape=slot.whole_shape,
            trained=trained,
            tp_dim=slot.split.dim if slot.split else None,
            tp_shape=slot.shape,
            ep=slot.ep,
            shard=expert_shard(shard, slot.ep),
            replicas=outcome.job.world // (math.lcm(shard, slot.ep) * storage.tp * storage.pp),
            precision=usual if slot.fp8.scale is None else "fp8",
            gathered_in="fp8" if slot.fp8.is_gathered else usual,
            reason=slot.fp8.reason or None,
        )
        for _, trained, slot in storage.slots()
    }
    return tuple(found[name] for name, _ in model.named_parameters())


def _advice(inquiry: Inquiry, outcome: Outcome) -> tuple[Suggestion, ...]:
    asked = inquiry.asked
    if asked.batch is None and asked.global_tokens is None:  # A search may have chosen one.
        asked = replace(asked, batch=outcome.plan.batch)
    return tuple(
        Suggestion(
            change=advice.change,
            peak_bytes=advice.outcome.placed.memory.peak,
            step_s=advice.outcome.timeline.step_s,
            tokens_per_s_per_gpu=advice.outcome.tokens_per_s_per_gpu,
        )
        for advice in advise(inquiry.study, asked, outcome)
    )
