"""Runs a generated program as one node of autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parcomp.runtime.driving import channels, drive, host_of, releasing, running
from parcomp.runtime.experts import check_exchanges
from parcomp.runtime.gradients import Gradients
from parcomp.runtime.offload import Offload
from parcomp.runtime.passes import backward_pass, forward_pass
from parcomp.runtime.pending import (
    FIRST_TENSOR,
    Saved,
    as_node,
    await_backward,
    check_backward,
    cotangents_of,
)
from parcomp.runtime.recording import Playback
from parcomp.runtime.sameness import ONE_LOSS, Shared, agree, compare_gradients
from parcomp.runtime.shards import Shards
from parcomp.runtime.shortage import Prediction
from parcomp.runtime.turns import before_turn
from parcomp.runtime.weights import Weights


@dataclass(frozen=True)
class Executable:
    """A generated module, and what the runtime must know to call it."""

    source: str
    forward: Callable[..., Any]
    # Gives the backward for a set of outputs that have a gradient.
    backward: Callable[[frozenset[int]], Callable[..., Any]] | None
    # For each output, the parameters and the inputs that its gradient reaches.
    reached_parameters: tuple[frozenset[str], ...]
    reached_inputs: tuple[frozenset[int], ...]
    # The outputs whose gradient backward takes.
    differentiable: tuple[bool, ...]
    # The inputs that the model writes to. Their new values follow the outputs.
    updated: tuple[int, ...]
    shared: Shared | None  # under tensor or context parallelism
    # What a profiler's trace calls the steps of each pass.
    forward_spans: tuple[str, ...]
    backward_spans: tuple[str, ...]
    offloads: bool = False  # whether both passes take `host`
    expert_exchanges: int = 0  # their digest, under ep


def run(
    program: Executable,
    shards: Shards,
    inputs: Sequence[torch.Tensor],
    sizes: Sequence[int],
    playback: Playback | None,
    predict: Prediction,
) -> Sequence[torch.Tensor]:
    with forward_pass(shards, predict):
        if shards.mesh.ep > 1:
            check_exchanges(shards.mesh, program.expert_exchanges)
        if program.backward is None:
            with torch.no_grad():
                host = host_of(shards, program.offloads)
                return _forward(program, shards, Weights(shards), host, inputs, sizes)[0]
        call = program, shards, sizes, len(inputs), playback, predict
        return as_node(_Call, call, shards, inputs)


def _forward(
    program: Executable,
    shards: Shards,
    weights: Weights,
    host: list[Offload],
    inputs: Sequence[torch.Tensor],
    sizes: Sequence[int],
    playback: Playback | None = None,
) -> tuple[list[torch.Tensor], Saved]:
    # Backward, and any recomputation in it, must see an updated buffer as this call found it.
    found = [tensor.clone() if i in program.updated else tensor for i, tensor in enumerate(inputs)]
    with releasing(host, is_last=False), running(shards):
        draw, groups = agree(program.shared, shards, inputs), channels(shards)
        arguments = weights, *host, *groups, draw, *found, *sizes
        results, saved = drive(program.forward, program.forward_spans, playback, *arguments)
    count = len(results) - len(program.updated)
    for index, value in zip(program.updated, results[count:], strict=True):
        inputs[index].copy_(value)
    # New tensor objects: an output that is also saved would otherwise keep its own graph alive.
    return [_owned(output, playback).detach() for output in results[:count]], saved


def _owned(tensor: torch.Tensor, playback: Playback | None) -> torch.Tensor:
    """A tensor that the user may keep, where the next replay would write over this one."""
    return tensor.clone() if playback and playback.recording.holds(tensor) else tensor


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], anchor: torch.Tensor, *tensors: torch.Tensor) -> Any:
        program, shards, sizes, count, playback, ctx.predict = call
        ctx.call = program, shards, sizes
        weights, host = Weights(shards, playback and playback.recording), host_of(shards, program.offloads)
        outputs, saved = _forward(program, shards, weights, host, tensors[:count], sizes, playback)
        return await_backward(ctx, shards, outputs, program.differentiable, (playback, weights, host), saved)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Any:
        shards = ctx.call[1]
        with before_turn():
            check_backward(ctx, shards)
        with backward_pass(shards, ctx) as begin_writing:
            return _Call._backward(ctx, upstream, begin_writing)

    @staticmethod
    def _backward(
        ctx: Any, upstream: Sequence[torch.Tensor | None], begin_writing: Callable[[], None]
    ) -> Any:
        program, shards, sizes = ctx.call
        (playback, weights, host), saved, _, _ = ctx.pending
        ctx.pending = None

        given = {i: grad for i, grad in enumerate(upstream) if grad is not None}
        backward = program.backward(frozenset(given))
        parameters = frozenset[str]().union(*(program.reached_parameters[i] for i in given))
        inputs = frozenset[int]().union(*(program.reached_inputs[i] for i in given))
        cotangents = cotangents_of(ctx, given, shards.device).values()
        with releasing(host, is_last=True), running(shards):
            begin_writing()
            grads, groups = Gradients(shards, parameters, playback and playback.recording), channels(shards)
            comparison = program.shared and compare_gradients(program.shared, shards, given)
            arguments = weights, *host, *groups, grads, saved, *cotangents, *sizes
            input_grads = drive(backward, program.backward_spans, playback, *arguments)
        shards.unsynced = not shards.syncing
        if comparison:  # Read only now, so that the GPU is never left waiting for the host.
            comparison.finish(ONE_LOSS)
        results: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index in inputs:
            results[FIRST_TENSOR + index] = _owned(input_grads[index], playback)
        return tuple(results)
