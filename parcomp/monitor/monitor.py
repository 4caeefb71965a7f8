"""`parcomp.Monitor`."""

import os
import socket
import time
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcomp.dispatch import dispatcher_of
from parcomp.errors import ParcompError
from parcomp.monitor import memory
from parcomp.monitor.calls import Calls
from parcomp.monitor.outputs import JsonLines, Location, Output, TensorBoard, Terminal
from parcomp.monitor.record import Reading, Record, record_of
from parcomp.runtime import collectives, waits
from parcomp.runtime.agreement import together
from parcomp.runtime.journal import name_ranks
from parcomp.runtime.turns import turn


class Monitor:
    """Reports a compiled model's speed, memory and slowest rank, beside what its plan predicts.

    Every rank makes one, and calls `step` after each optimizer step. Rank 0 writes a report every `every`
    steps: to the terminal, to the file `jsonl`, and to the folder `tensorboard`. `start` is the number of
    steps that a resumed run has behind it.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        every: int = 10,
        start: int = 0,
        terminal: bool = True,
        jsonl: Location | None = None,
        tensorboard: Location | None = None,
    ) -> None:
        if (dispatcher := dispatcher_of(model)) is None:
            raise ParcompError(
                f"Monitor watches a compiled model, and this {type(model).__name__} is none. "
                "Pass what parcomp.compile returned."
            )
        self._calls: Calls | None = Calls()
        self._target = dispatcher.watch(self._calls)
        self._world = world = self._target.world
        self._outputs: list[Output] = []
        with together(world, "Give every rank's Monitor the same every and start.", "Monitor") as facts:
            _check_arguments(every, start, jsonl, tensorboard)
            facts["steps to report"] = f"every={every}, start={start}"
            if world.rank == 0:
                self._outputs += [Terminal()] if terminal else []
                self._outputs += [] if jsonl is None else [JsonLines(jsonl)]
                self._outputs += [] if tensorboard is None else [TensorBoard(tensorboard, start)]
        self._every, self._step = int(every), int(start)
        self._stopwatch = waits.stopwatch(world.device) if world.group else None
        self._flushes, self._was_flushing = 0, False
        self._allocator()
        self._meet()
        self._begin()

    def step(self, **values: float | Tensor) -> Record | None:
        """Ends a step. On one that reports, this is collective, and every rank gets the record.

        `values`, such as `loss=loss`, are reported as their means over those steps and all ranks.
        """
        if self._calls is None:
            raise ParcompError("this Monitor is closed. Make another, with start= at the present step.")
        for name, value in values.items():
            total, count = self._values.get(name, (0.0, 0))
            self._values[name] = total + _scalar(name, value), count + 1
        self._step += 1
        if self._step % self._every:
            return None
        steps = self._step - self._first
        readings = self._gather(self._read(self._calls, steps))
        record = record_of(readings, self._step, steps, self._target)
        self._write(record)
        self._warn_of_flushes(readings)
        self._begin()
        return record

    def close(self) -> None:
        """Stops watching, on this rank alone. Steps since the last report are not reported."""
        self._calls = self._stopwatch = None
        while self._outputs:
            self._outputs.pop().close()

    def _begin(self) -> None:
        self._values: dict[str, tuple[Any, int]] = {}
        self._first, self._since, self._waited = self._step, time.perf_counter(), self._waited_so_far()

    def _meet(self) -> None:
        """A rank that is late only after a step's last collective shows in this one."""
        device = self._world.device
        with turn(f"the monitor's report of step {self._step}"):
            collectives.all_reduce_sum(torch.zeros(1, device=device), self._world.group)
        if device.type == "cuda":
            # Not the whole device, which may be copying a checkpoint in the background.
            torch.cuda.current_stream(device).synchronize()

    def _read(self, calls: Calls, steps: int) -> Reading:
        self._meet()
        return Reading(
            seconds=time.perf_counter() - self._since,
            waited_s=self._waited_so_far() - self._waited,
            host=socket.gethostname(),
            totals=calls.take(steps),
            allocator=self._allocator(),
            host_peak_bytes=memory.host_peak(),
            host_available_bytes=memory.host_available(),
            values={name: (float(total), count) for name, (total, count) in self._values.items()},
        )

    def _waited_so_far(self) -> float:
        return self._stopwatch.read() if self._stopwatch else 0.0

    def _allocator(self) -> memory.Allocator | None:
        """With the flushes since the last reading. Someone may have reset torch's count meanwhile."""
        if (found := memory.allocator(self._world.device)) is None:
            return None
        before, self._flushes = self._flushes, found.flushes
        return found._replace(flushes=found.flushes - before) if found.flushes >= before else found

    def _gather(self, reading: Reading) -> list[Reading]:
        everyone = [reading] * self._world.size
        if self._world.group is not None:
            dist.all_gather_object(everyone, reading, self._world.group)
        return everyone

    def _write(self, record: Record) -> None:
        for output in self._outputs:
            try:
                output.write(record)
            except OSError as error:  # A full disk for logs is no reason to end a job.
                warnings.warn(f"the monitor could not write a report: {error}", stacklevel=3)

    def _warn_of_flushes(self, readings: Sequence[Reading]) -> None:
        ranks = [rank for rank, x in enumerate(readings) if x.allocator and x.allocator.flushes]
        if ranks and not self._was_flushing and self._world.rank == 0:
            warnings.warn(
                f"the CUDA allocator began to flush its cache by step {self._step}, on {name_ranks(ranks)}. "
                "Each flush stalls the GPU, and every rank with it. Set a lower memory in the plan, so that "
                "it keeps less, or use a smaller batch or a larger shard.",
                stacklevel=3,
            )
        self._was_flushing = bool(ranks)


def _check_arguments(every: Any, start: Any, jsonl: object, tensorboard: object) -> None:
    for name, value, least in (("every", every, 1), ("start", start, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise ParcompError(f"{name}={value!r} is not valid. Use a whole number from {least} up.")
    for name, path in (("jsonl", jsonl), ("tensorboard", tensorboard)):
        if not isinstance(path, str | os.PathLike | None) or path == "":
            raise ParcompError(f"{name}={path!r} is not valid. Use a path, or None.")


def _scalar(name: str, value: object) -> Any:
    """A tensor stays where it is, since reading it would wait for the GPU."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).float()
    if isinstance(value, Real):
        return float(value)
    what = (
        f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
    raise ParcompError(f"{name} is {what}. The monitor reports numbers, and tensors of one element.")
