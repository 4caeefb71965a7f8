"""Starts the job's process group, and puts a time limit on every wait in it."""

from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.runtime import watchdog
from parcomp.runtime.meeting import Meeting, job_timeout
from parcomp.runtime.watchdog import Watchdog
from parcomp.torch_private import one_channel_options, timeout_of

ROLL = "parcomp_roll"  # describes the group in which turns open
# Seconds by which a back end's own timeout follows the watchdog's, since that one explains nothing.
_BACKSTOP_S = 30.0


def start_group(gpu: torch.device | None, timeout: float | None) -> None:
    """From torchrun's variables.

    torchrun keeps its store over restarts, and ranks would find there the addresses of their dead
    predecessors. So the group's keys go under a name that these ranks have agreed on.
    """
    limit: dict[str, Any] = {} if timeout is None else {"timeout": timedelta(seconds=timeout)}
    store, rank, size = next(dist.rendezvous("env://", **limit))
    with closing(Meeting("parcomp.compile", ParcompError, timeout, (store, rank, size))) as meeting:
        meeting.take_roll()
    store = dist.PrefixStore(meeting.name, store)
    backend = "gloo" if gpu is None else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu, **limit)


def watch(device: torch.device, timeout: float | None, groups: Iterable[dist.ProcessGroup | None]) -> None:
    """Collective the first time in a job. A `timeout` holds from here on, also in the earlier `groups`."""
    world = dist.group.WORLD
    assert world is not None
    if (dog := watchdog.current()) is None:
        seconds = timeout or job_timeout()
        if dist.get_backend() == "fake":  # One process plays all ranks.
            dog = Watchdog(device, _roll_group(seconds), seconds)
        else:
            with closing(Meeting("parcomp.compile", ParcompError, seconds)) as meeting:
                meeting.take_roll()
            dog = Watchdog(device, _roll_group(seconds), seconds)
            dog.start(world.get_group_store(), meeting.name)
    dog.timeout = timeout or dog.timeout
    limit = backstop(dog.timeout)
    for group in {world, *groups, dog.roll()}:
        # It is only ever raised, since the program may count on the default group's.
        if group is not None and (own := timeout_of(group)) is not None and own < limit:
            group.set_timeout(limit)


def backstop(seconds: float) -> timedelta:
    return timedelta(seconds=seconds + _BACKSTOP_S)


def _roll_group(seconds: float) -> dist.ProcessGroup:
    limit, backends = backstop(seconds), dist.get_backend_config()
    if "smddp" in backends:  # It may have no second group to give.
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    options = one_channel_options(limit) if dist.get_backend() == "nccl" else None
    return dist.new_group(timeout=limit, pg_options=options, group_desc=ROLL)
