"""Runs a generated `forward` or `backward`, and makes the objects that it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch

from parcomp.runtime.context import Context
from parcomp.runtime.exchange import Channel, Exchange
from parcomp.runtime.experts import Experts
from parcomp.runtime.offload import Offload
from parcomp.runtime.profiling import with_spans
from parcomp.runtime.recording import Playback
from parcomp.runtime.shards import Shards
from parcomp.torch_private import is_profiling


@contextmanager
def running(shards: Shards) -> Iterator[None]:
    """On this rank's device and without autocast. However the block ends, the side streams are joined."""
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
def releasing(host: list[Offload], is_last: bool) -> Iterator[None]:
    """Gives host memory back after a call's last pass, or one that raises: a traceback can live long."""
    try:
        yield
    except BaseException:
        is_last = True
        raise
    finally:
        for offload in host if is_last else ():
            offload.close()


def drive(
    driver: Callable[..., Any], spans: Sequence[str], playback: Playback | None, *arguments: Any
) -> Any:
    """Runs the generated `forward` or `backward`. Graphs and a profiler's names take its steps' places."""
    if playback is None and not is_profiling():
        return driver(*arguments)
    with playback.standing_in(driver.__globals__) if playback else nullcontext(driver.__globals__) as module:
        named = with_spans(module, spans) if is_profiling() else module
        return FunctionType(driver.__code__, named)(*arguments)
