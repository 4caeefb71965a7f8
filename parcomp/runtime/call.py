"""Runs a generated program as one node of autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from parcomp.errors import ParcompError
from parcomp.runtime.context import Context
from parcomp.runtime.draws import mix, shared_draws
from parcomp.runtime.exchange import Channel, Exchange
from parcomp.runtime.experts import Experts, check_exchanges
from parcomp.runtime.gradients import Gradients
from parcomp.runtime.offload import Offload
from parcomp.runtime.passes import backward_pass, forward_pass
from parcomp.runtime.profiling import with_spans
from parcomp.runtime.recording import Playback
from parcomp.runtime.sameness import Comparison, Shared
from parcomp.runtime.shards import Shards
from parcomp.runtime.shortage import Prediction
from parcomp.runtime.turns import about, before_turn
from parcomp.runtime.weights import Weights
from parcomp.torch_private import is_profiling, will_engine_execute

ONE_LOSS = (
    "Compute the same loss from the model's outputs on ranks with one data_rank. The gradients that this "
    "backward left are wrong."
)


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
        # The parameters are passed only so that torch.autograd.grad comes here to be refused.
        trained = [piece.parameter for pieces in shards.trained for piece in pieces]
        anchor = torch.empty(0, device=shards.device, requires_grad=True)
        call = program, shards, sizes, len(inputs), playback, predict
        return _Call.apply(call, anchor, *inputs, *trained)


@contextmanager
def running(shards: Shards) -> Iterator[None]:
    device = shards.device
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            yield
        finally:
            shards.join()


def channels(shards: Shards) -> list[Channel]:
    """What generated code takes as `tp`, `cp` and `ep`, if it does."""
    mesh = shards.mesh
    return [
        kind(shards) for kind, n in ((Exchange, mesh.tp), (Context, mesh.cp), (Experts, mesh.ep)) if n > 1
    ]


def host_of(shards: Shards, offloads: bool) -> list[Offload]:
    """What generated code takes as `host`, if it does."""
    return [Offload(shards.host_blocks, shards.host_stream, shards.device)] if offloads else []


@contextmanager
def closing(host: list[Offload], is_last: bool) -> Iterator[None]:
    """Gives a call's host memory back at once where it raises, since a traceback can live long."""
    try:
        yield
    except BaseException:
        is_last = True
        raise
    finally:
        for offload in host if is_last else ():
            offload.close()


def agree(shared: Shared | None, shards: Shards, inputs: Sequence[torch.Tensor]) -> Callable[..., int]:
    """Checks that the ranks which share this call were given the same. Returns the source of its seeds."""
    if shared is None:
        return shards.draw
    given = {name: inputs[index] for index, name in shared.arguments.items()}
    with about("the inputs' fingerprints"):
        comparison = Comparison(shards.mesh, shared, given, shards.draw() if shared.draws else 0)
    seed = comparison.finish(
        "Give ranks with one data_rank the same batch: choose it, and seed whatever alters it, by "
        "model.data_rank and not by the process's rank."
    )
    mesh = shards.mesh
    return shared_draws(mix(seed, mesh.pp_rank) if mesh.pp_rank else seed, mesh.tp_rank, mesh.cp_rank)


def _forward(
    program: Executable,
    shards: Shards,
    weights: Weights,
    host: list[Offload],
    inputs: Sequence[torch.Tensor],
    sizes: Sequence[int],
    playback: Playback | None = None,
) -> tuple[list[torch.Tensor], dict[int, list[Any]]]:
    # Backward, and any recomputation in it, must see an updated buffer as this call found it.
    found = [tensor.clone() if i in program.updated else tensor for i, tensor in enumerate(inputs)]
    with closing(host, is_last=False), running(shards):
        draw, groups = agree(program.shared, shards, inputs), channels(shards)
        arguments = weights, *host, *groups, draw, *found, *sizes
        results, saved = drive(program.forward, program.forward_spans, playback, *arguments)
    count = len(results) - len(program.updated)
    for index, value in zip(program.updated, results[count:], strict=True):
        inputs[index].copy_(value)
    # New tensor objects: an output that is also saved would otherwise keep its own graph alive.
    return [_owned(output, playback).detach() for output in results[:count]], saved


def drive(
    driver: Callable[..., Any], spans: Sequence[str], playback: Playback | None, *arguments: Any
) -> Any:
    """Runs the generated `forward` or `backward`. Graphs and a profiler's names take its steps' places."""
    if playback is None and not is_profiling():
        return driver(*arguments)
    with playback.standing_in(driver.__globals__) if playback else nullcontext(driver.__globals__) as module:
        named = with_spans(module, spans) if is_profiling() else module
        return FunctionType(driver.__code__, named)(*arguments)


def _owned(tensor: torch.Tensor, playback: Playback | None) -> torch.Tensor:
    """A tensor that the user may keep, where the next replay would write over this one."""
    return tensor.clone() if playback and playback.recording.holds(tensor) else tensor


def versions_of(saved: dict[int, list[Any]]) -> list[int]:
    return [x._version for values in saved.values() for x in values if isinstance(x, torch.Tensor)]


def weight_versions_of(shards: Shards) -> list[int]:
    return [part._version for flats in shards.slices for part in flats]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        program, shards, sizes, count, playback, ctx.predict = call
        ctx.call, ctx.number = (program, shards, sizes), shards.calls
        weights, host = Weights(shards, playback and playback.recording), host_of(shards, program.offloads)
        outputs, saved = _forward(program, shards, weights, host, tensors[1 : 1 + count], sizes, playback)
        ctx.pending = playback, weights, host, saved, versions_of(saved), weight_versions_of(shards)
        ctx.types = [(output.shape, output.dtype) for output in outputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(o for o, d in zip(outputs, program.differentiable, strict=True) if not d)
        )
        shards.live_calls.add(ctx)
        return tuple(outputs)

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
        playback, weights, host, saved, _, _ = ctx.pending
        ctx.pending = None

        given = frozenset(i for i, grad in enumerate(upstream) if grad is not None)
        backward = program.backward(given)
        parameters = frozenset[str]().union(*(program.reached_parameters[i] for i in given))
        inputs = frozenset[int]().union(*(program.reached_inputs[i] for i in given))
        cotangents = [
            torch.zeros((), dtype=dtype, device=shards.device).expand(shape) if grad is None else grad
            for grad, (shape, dtype), wanted in zip(upstream, ctx.types, program.differentiable, strict=True)
            if wanted
        ]
        with closing(host, is_last=True), running(shards):
            begin_writing()
            grads, groups = Gradients(shards, parameters, playback and playback.recording), channels(shards)
            sent = {f"the gradient of output {i}": x for i, x in enumerate(upstream) if x is not None}
            with about("the outputs' gradients' fingerprints"):
                comparison = program.shared and Comparison(shards.mesh, program.shared, sent)
            arguments = weights, *host, *groups, grads, saved, *cotangents, *sizes
            input_grads = drive(backward, program.backward_spans, playback, *arguments)
        shards.unsynced = not shards.syncing
        if comparison:  # Read only now, so that the GPU is never left waiting for the host.
            comparison.finish(ONE_LOSS)
        results: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index in inputs:
            results[2 + index] = _owned(input_grads[index], playback)
        return tuple(results)


def check_backward(ctx: Any, shards: Shards) -> None:
    if ctx.pending is None:
        raise ParcompError(
            "backward has already run through this call, and freed what it saved. "
            "Add the losses and call backward once, or call the model again."
        )
    if torch.is_grad_enabled():
        raise ParcompError("a compiled model has no second derivatives: call backward without create_graph")
    if not will_engine_execute(ctx.next_functions[0][0]):
        raise ParcompError(
            "torch.autograd.grad and backward(inputs=...) cannot pass through a compiled model, which "
            "reduces gradients straight into .grad. Call backward() and read .grad."
        )
    shards.check_gradients()
    *_, saved, versions, weight_versions = ctx.pending
    if weight_versions_of(shards) != weight_versions:
        raise ParcompError(
            "the parameters changed between this call and its backward. Run backward before optimizer.step()."
        )
    if versions_of(saved) != versions:
        raise ParcompError(
            "an input, output or buffer that backward needs was changed in place after the call. "
            "Change a clone of it."
        )
