"""What surrounds a call's forward and its backward, so that an exception in either leaves no wrong state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from parcomp.runtime import shortage
from parcomp.runtime.shards import Shards
from parcomp.runtime.turns import turn


@contextmanager
def forward_pass(shards: Shards, predict: shortage.Prediction) -> Iterator[None]:
    """Replicas of a whole model communicate nothing in it, so one of them may evaluate alone."""
    is_shared = _communicates_forward(shards)
    shards.calls += is_shared
    name = shards.qualified(f"call {shards.calls}")
    with turn(name) if is_shared else nullcontext(), explaining(shards, predict):
        yield


@contextmanager
def backward_pass(shards: Shards, call: Any) -> Iterator[Callable[[], None]]:
    """`call` is autograd's context. Yields what to call before `.grad` is first changed."""
    if _communicates_forward(shards):
        number = call.number
    else:
        number = shards.calls = shards.calls + 1
    # Ranks that differ in these would reduce in other groups, or add to gradients of other batches.
    name = shards.qualified(f"the backward of call {number}") + " inside no_sync" * (not shards.syncing)
    name += " into earlier gradients" * shards.has_gradients
    name += f" ({shards.failed_backwards} failed before)" * bool(shards.failed_backwards)
    shards.live_calls.discard(call)
    is_writing = False

    def begin_writing() -> None:
        nonlocal is_writing
        is_writing = True

    try:
        with turn(name), explaining(shards, call.predict):
            yield begin_writing
    except BaseException:
        shards.failed_backwards += is_writing
        shards.is_spoilt |= is_writing
        raise


def _communicates_forward(shards: Shards) -> bool:
    mesh = shards.mesh
    return mesh.shard * mesh.call_size * mesh.ep > 1


@contextmanager
def explaining(shards: Shards, predict: shortage.Prediction) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        used, live = shortage.used_on(shards.device), len(shards.live_calls) + 1
        shortage.explain(error, lambda: shortage.account(predict(), used, shards.plan, live))
        raise
