"""What a call leaves in its node of autograd until backward, and the checks that backward may use it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.runtime.shards import Shards
from parcomp.torch_private import will_engine_execute

# The node's arguments before the call's tensors: what describes the call, and the anchor.
FIRST_TENSOR = 2

Saved = dict[int, list[Any]]  # by step


class Pending(NamedTuple):
    kept: Any  # all else that backward needs
    saved: Saved
    versions: list[int]
    weight_versions: list[int]


def as_node(
    function: type[torch.autograd.Function], call: object, shards: Shards, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The parameters are passed only so that torch.autograd.grad comes to the node to be refused.

    Only a plain backward reaches the anchor, by which the node tells the two apart.
    """
    trained = [piece.parameter for pieces in shards.trained for piece in pieces]
    anchor = torch.empty(0, device=shards.device, requires_grad=True)
    return function.apply(call, anchor, *tensors, *trained)


def await_backward(
    ctx: Any,
    shards: Shards,
    outputs: Sequence[Tensor],
    differentiable: Sequence[bool],
    kept: object,
    saved: Saved,
) -> tuple[Tensor, ...]:
    """Ends the node's forward, and gives what that returns. Backward sets `ctx.pending` to None."""
    ctx.number = shards.calls
    ctx.pending = Pending(kept, saved, _versions(saved), _weight_versions(shards))
    ctx.types = {i: (x.shape, x.dtype) for i, x in enumerate(outputs) if differentiable[i]}
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(x for x, has in zip(outputs, differentiable, strict=True) if not has))
    shards.live_calls.add(ctx)
    return tuple(outputs)


def cotangents_of(ctx: Any, given: dict[int, Tensor], device: torch.device) -> dict[int, Tensor]:
    """For each differentiable output in order: the gradient that it was given, or zeros."""
    return {
        i: given[i] if i in given else torch.zeros((), dtype=dtype, device=device).expand(shape)
        for i, (shape, dtype) in ctx.types.items()
    }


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
    _, saved, versions, weight_versions = ctx.pending
    if _weight_versions(shards) != weight_versions:
        raise ParcompError(
            "the parameters changed between this call and its backward. Run backward before optimizer.step()."
        )
    if _versions(saved) != versions:
        raise ParcompError(
            "an input, output or buffer that backward needs was changed in place after the call. "
            "Change a clone of it."
        )


def _versions(saved: Saved) -> list[int]:
    return [x._version for values in saved.values() for x in values if isinstance(x, Tensor)]


def _weight_versions(shards: Shards) -> list[int]:
    return [part._version for flats in shards.slices for part in flats]
