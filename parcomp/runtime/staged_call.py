"""Runs a pipelined program as one node of autograd, between two plain functions.

No gradient is reduced before backward. Data ranks may scale their losses differently, and an average of their
gradients could not be scaled afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.runtime import collectives
from parcomp.runtime.draws import mix
from parcomp.runtime.driving import running
from parcomp.runtime.gradients import Gradients
from parcomp.runtime.passes import backward_pass, forward_pass
from parcomp.runtime.pending import FIRST_TENSOR, as_node, await_backward, check_backward, cotangents_of
from parcomp.runtime.relay import Relay, Wiring
from parcomp.runtime.rounds import Backward
from parcomp.runtime.sameness import ONE_LOSS, Shared, agree, compare_gradients
from parcomp.runtime.shards import Shards
from parcomp.runtime.shortage import Prediction
from parcomp.runtime.turns import about, beyond_recall


@dataclass(frozen=True)
class StagedExecutable:
    """A generated module, and what the runtime must know to call it. Some fields are as in `Executable`."""

    source: str
    forward: Callable[..., list[Tensor]]  # what precedes the microbatches
    after: Callable[..., list[Tensor]]
    wiring: Wiring
    count: Callable[[tuple[int, ...]], int]  # of the microbatches, by the call's sizes
    backward: Backward
    reached_parameters: tuple[frozenset[str], ...]
    reached_inputs: tuple[frozenset[int], ...]
    differentiable: tuple[bool, ...]
    updated: tuple[int, ...]
    shared: Shared


class _Call(NamedTuple):
    program: StagedExecutable
    shards: Shards
    sizes: tuple[int, ...]
    microbatches: int
    draw: Callable[..., int]
    predict: Prediction
    tensors: int  # how many the stages read: the inputs, and what precedes the microbatches


def run_staged(
    program: StagedExecutable,
    shards: Shards,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    predict: Prediction,
) -> Sequence[Tensor]:
    with forward_pass(shards, predict):
        with running(shards), torch.no_grad():
            count = program.count(tuple(sizes))
            draw = agree(replace(program.shared, trace=mix(program.shared.trace, count)), shards, inputs)
            tensors = [*inputs, *program.forward(*inputs, *sizes)]
        call = _Call(program, shards, tuple(sizes), count, draw, predict, len(tensors))
        if program.backward is Backward.NONE:
            with torch.no_grad():
                outputs: Sequence[Tensor] = _forward(call, tensors)[0]
        else:
            outputs = as_node(_StagedCall, call, shards, tensors)
        with running(shards):
            return program.after(*outputs, *inputs, *sizes)


def _forward(call: _Call, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Relay]:
    program, shards, sizes = call.program, call.shards, call.sizes
    found = [x.clone() if i in program.updated else x.detach() for i, x in enumerate(tensors)]
    with running(shards):
        slots, is_inside = _agreed(shards, call.microbatches, program.backward is Backward.INSIDE)
        relay = Relay(program.wiring, shards, found, sizes, call.microbatches, slots)
        ones = {}
        if is_inside:
            index = program.differentiable.index(True)
            dtype = program.wiring.types(*sizes)[program.wiring.results[index].value][1]
            ones[index] = torch.ones((), dtype=dtype, device=shards.device)
        with beyond_recall():
            relay.run(call.draw, ones, frozenset(ones))
            results = relay.results()
    outputs = len(results) - len(program.updated)
    for index, value in zip(program.updated, results[outputs:], strict=True):
        tensors[index].copy_(value)
    return results[:outputs], relay


def _agreed(shards: Shards, count: int, is_inside: bool) -> tuple[int, bool]:
    """Layers that are gathered for each pass need all ranks to run as many passes, in one order."""
    if not shards.gathers_each_pass:
        return count, is_inside
    found = torch.tensor([count, not is_inside], device=shards.device)
    with about("the number of microbatches"):
        collectives.all_reduce_max(found, shards.mesh.world.group)
    most, any_afterwards = found.tolist()
    return most, not any_afterwards


def _check_together(ctx: Any, shards: Shards) -> None:
    """Only the stage that saved a tensor sees that it has changed."""
    failed = torch.zeros(1, device=shards.device)
    try:
        check_backward(ctx, shards)
    except ParcompError:
        collectives.all_reduce_max(failed + 1, shards.mesh.call_group)
        raise
    collectives.all_reduce_max(failed, shards.mesh.call_group)
    if failed.item():
        raise ParcompError(
            "another rank of this pipeline refused the backward, and says why: a parameter, an input or an "
            "output was changed in place after the call, or an earlier backward raised."
        )


def _scale(gradients: list[Tensor], scale: Tensor) -> None:
    """A zero stays one under an infinite scale, as where a mean is of nothing: autograd would drop it."""
    if not scale.isfinite():
        for gradient in gradients:
            zeros = gradient == 0
            gradient.mul_(scale).masked_fill_(zeros, 0.0)
    elif gradients:
        torch._foreach_mul_(gradients, scale)


class _StagedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, anchor: Tensor, *tensors: Tensor) -> Any:
        ctx.call, ctx.predict = (call.program, call.shards), call.predict
        outputs, relay = _forward(call, tensors[: call.tensors])
        saved = dict(enumerate(x for steps in relay.saved.values() for x in steps.values()))
        # Only the gradient is kept of a call that has run its backward, and not the gathered weights.
        kept = relay.held if relay.has_run_backward else relay
        return await_backward(ctx, call.shards, outputs, call.program.differentiable, kept, saved)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        with backward_pass(ctx.call[1], ctx) as begin_writing:
            return _StagedCall._backward(ctx, upstream, begin_writing)

    @staticmethod
    def _backward(ctx: Any, upstream: Sequence[Tensor | None], begin_writing: Callable[[], None]) -> Any:
        program, shards = ctx.call
        _check_together(ctx, shards)
        kept, ctx.pending = ctx.pending.kept, None
        given = {i: grad for i, grad in enumerate(upstream) if grad is not None}
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        with running(shards):
            comparison = compare_gradients(program.shared, shards, given)
            if isinstance(kept, Relay):
                with beyond_recall():
                    kept.run(None, cotangents_of(ctx, given, shards.device), frozenset(given))
                for index in sorted({x for i in given for x in program.reached_inputs[i]}):
                    results[FIRST_TENSOR + index] = kept.input_gradient(index)
                kept = kept.held
            else:
                scale = sum(given.values(), torch.zeros((), device=shards.device)).float()
                _scale(list(kept.values()), scale)
            parameters = frozenset[str]().union(*(program.reached_parameters[i] for i in given))
            begin_writing()
            Gradients(shards, parameters).reduce_held(kept)
        shards.unsynced = not shards.syncing
        comparison.finish(ONE_LOSS)
        return tuple(results)
