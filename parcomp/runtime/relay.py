"""Runs one rank's passes of a pipelined call, and hands their results to its neighbours."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.runtime import collectives
from parcomp.runtime.buffers import MASTER_DTYPE, layers_in_turn
from parcomp.runtime.driving import channels, drive, host_of, releasing
from parcomp.runtime.offload import Offload
from parcomp.runtime.rounds import UNDER_WAY, Pass, Round, messages, rounds
from parcomp.runtime.shards import Shards
from parcomp.runtime.turns import about
from parcomp.runtime.weights import Weights

Types = Mapping[int, tuple[list[int], torch.dtype]]  # by a value's number


class Stage(NamedTuple):
    """One of this rank's. Pairs are of forward and backward, and values go by their numbers."""

    forward: Callable[..., Any]
    backward: Callable[[frozenset[int]], Callable[..., Any]]  # for the results that have a gradient
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seeded: tuple[int, ...]  # the outputs whose gradient backward takes
    spans: tuple[Sequence[str], ...]
    gathers: tuple[Sequence[tuple[int, int | None]], ...]  # units and their buffers
    offloads: bool


class Result(NamedTuple):
    value: int
    stage: int
    dim: int | None  # that has the rows; None for a sum


@dataclass(frozen=True)
class Wiring:
    """How values pass between the stages. They go by their numbers, and the call's tensors have the first."""

    stages: Mapping[int, Stage]
    # After each stage but the last: the values that go on to the next, and those whose gradients come back.
    onward: tuple[tuple[int, ...], ...]
    back: tuple[tuple[int, ...], ...]
    results: tuple[Result, ...]
    cuts: tuple[int | None, ...]  # for each of the call's tensors, the dimension that has the rows
    batch: int | None  # its position among the sizes
    types: Callable[..., Types]  # by the sizes


class _StayingWeights(Weights):
    """A unit that takes no turn on the shared buffers is gathered once, for all microbatches."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        self._taking_turns = frozenset(layers_in_turn(shards.held, shards.plan))

    def prefetch(self, unit: int, buffer: int | None = None) -> None:
        if unit in self._taking_turns or unit not in self._held:
            if buffer is None and unit in self._held:  # Its last gather may still write to that memory.
                self.release(unit)
            super().prefetch(unit, buffer)


class Relay:
    """`slots` is `count`, or more where other data ranks have more microbatches to gather weights for."""

    def __init__(
        self,
        wiring: Wiring,
        shards: Shards,
        tensors: Sequence[Tensor],
        sizes: Sequence[int],
        count: int,
        slots: int,
    ) -> None:
        self._wiring, self._shards, self._tensors, self._sizes = wiring, shards, tensors, sizes
        self._count, self._slots, self._place = count, slots, shards.mesh.pp_rank
        self._rows = 1 if wiring.batch is None else sizes[wiring.batch]
        self._weights = _StayingWeights(shards)
        self.saved: dict[tuple[int, int], dict[int, list[Any]]] = {}  # by microbatch and stage
        self.held: dict[int, Tensor] = {}  # each unit's whole gradient, summed over the microbatches
        self._hosts: dict[tuple[int, int], list[Offload]] = {}
        self._parts: dict[int, list[Tensor]] = defaultdict(list)  # of the results
        self._input_grads: dict[int, Tensor] = {}
        self.has_run_backward = False
        self._arrived: dict[Pass, tuple[int, dict[int, Tensor]]] = {}
        self._under_way: deque[tuple[int, list[Tensor]]] = deque()

    def run(
        self, draw: Callable[..., int] | None, cotangents: Mapping[int, Tensor], given: frozenset[int]
    ) -> None:
        """Forward with `draw`, and backward with results' `cotangents`, of which those `given` are real."""
        shards, plan = self._shards, self._shards.plan
        for index, unit in enumerate(shards.held.units if cotangents else ()):
            if size := unit.trained.size:
                self.held[index] = torch.zeros(size, dtype=MASTER_DTYPE, device=shards.device)
        order = rounds(shards.mesh.pp, plan.interleave, self._slots, draw is not None, bool(cotangents))
        try:
            for number, passes in enumerate(order):
                leaving: dict[int, Tensor] = {}
                if (own := passes[self._place]) and own.microbatch >= self._count:
                    for gather in self._wiring.stages[own.stage].gathers[own.backward]:
                        self._weights.prefetch(*gather)
                elif own:
                    leaving = (
                        self._backward(own, cotangents, given) if own.backward else self._forward(own, draw)
                    )
                self._exchange(number, passes, leaving)
        except BaseException:
            shards.join()
            for offload in (x for host in self._hosts.values() for x in host):
                offload.close()
            raise
        self._await(len(order))
        self.has_run_backward = bool(cotangents)

    def results(self) -> list[Tensor]:
        """Of the whole call, on every rank."""
        mesh, types, found = self._shards.mesh, self._wiring.types(*self._sizes), []
        for value, stage, dim in self._wiring.results:
            if parts := self._parts.pop(value, None):
                whole = _joined(parts, dim)
            else:
                whole = torch.empty(types[value][0], dtype=types[value][1], device=self._shards.device)
            if whole.numel():
                with about("the call's results"):
                    collectives.broadcast_from_first(whole, mesh.pp_group, stage % mesh.pp)
            found.append(whole)
        return found

    def input_gradient(self, index: int) -> Tensor:
        """Collective: any stage may have read that tensor."""
        total = self._input_grad(index)
        with about("an input's gradient"):
            collectives.all_reduce_sum(total, self._shards.mesh.pp_group)
        return total

    def _forward(self, own: Pass, draw: Callable[..., int] | None) -> dict[int, Tensor]:
        shards, wiring, (_, microbatch, number) = self._shards, self._wiring, own
        stage, values = wiring.stages[number], self._take(own)
        for x in (x for x in stage.inputs if x < len(wiring.cuts)):
            values[x] = self._rows_of(self._tensors[x], wiring.cuts[x], microbatch)
        host = self._hosts[microbatch, number] = host_of(shards, stage.offloads)
        arguments = self._weights, *host, *channels(shards), draw, *(values[x] for x in stage.inputs)
        outputs, self.saved[microbatch, number] = drive(
            stage.forward, stage.spans[0], None, *arguments, *self._sizes_of(microbatch)
        )
        values.update(zip(stage.outputs, outputs, strict=True))
        for result in (x for x in wiring.results if x.stage == number):
            self._parts[result.value].append(values[result.value])
        return {x: values[x] for x in self._carried(own)}

    def _backward(
        self, own: Pass, cotangents: Mapping[int, Tensor], given: frozenset[int]
    ) -> dict[int, Tensor]:
        wiring, (_, microbatch, number) = self._wiring, own
        stage, grads = wiring.stages[number], self._take(own)

        def add(value: int, grad: Tensor) -> None:
            grads[value] = grads[value] + grad if value in grads else grad

        for index, whole in cotangents.items():
            if (result := wiring.results[index]).stage == number:
                add(result.value, self._rows_of(whole, result.dim, microbatch))
        types = wiring.types(*self._sizes_of(microbatch))
        for x in (x for x in stage.seeded if x not in grads):  # Only this stage gives it a gradient.
            grads[x] = torch.zeros((), dtype=types[x][1], device=self._shards.device).expand(types[x][0])
        host = self._hosts[microbatch, number]
        arguments = (
            self._weights,
            *host,
            *channels(self._shards),
            self.held,
            self.saved.pop((microbatch, number)),
        )
        with releasing(host, is_last=True):
            found = drive(
                stage.backward(given),
                stage.spans[1],
                None,
                *arguments,
                *(grads.pop(x) for x in stage.seeded),
                *self._sizes_of(microbatch),
            )
        del self._hosts[microbatch, number]
        for position, grad in found.items():
            if (value := stage.inputs[position]) < len(wiring.cuts):
                self._rows_of(self._input_grad(value), wiring.cuts[value], microbatch).add_(grad)
            else:
                add(value, grad)
        return {x: grads[x] for x in self._carried(own)}

    def _exchange(self, number: int, passes: Round, leaving: dict[int, Tensor]) -> None:
        shards, pp = self._shards, self._shards.mesh.pp
        sent: list[collectives.Parcel] = []
        received: list[collectives.Parcel] = []
        carried: list[str] = []
        for done in messages(passes, len(self._wiring.onward) + 1):
            sender, receiver = done.stage % pp, done.following.stage % pp
            if done.microbatch >= self._count or self._place not in (sender, receiver):
                continue
            types = self._wiring.types(*self._sizes_of(done.microbatch))
            what = "gradients" if done.backward else "activations"
            carried.append(f"stage {done.stage}'s {what} for microbatch {done.microbatch}")
            if sender == self._place:
                # NCCL would not notice, and the receiver would read nonsense.
                for value, x in leaving.items():
                    assert (list(x.shape), x.dtype) == types[value], f"value {value} is not of its type"
                sent += [(receiver, x.contiguous()) for x in leaving.values()]
            else:
                new = {
                    x: torch.empty(types[x][0], dtype=types[x][1], device=shards.device)
                    for x in self._carried(done)
                }
                self._arrived[done.following] = number, new
                received += [(sender, x) for x in new.values()]
        if sent or received:
            assert shards.mesh.pp_group is not None
            if len(self._under_way) >= UNDER_WAY:
                self._await(self._under_way[0][0])
            self._under_way.append((number, [x for _, x in (*sent, *received)]))
            with shards.relay_stream.task(number), about(" and ".join(carried)):
                collectives.send_and_receive(sent, received, shards.mesh.pp_group)

    def _await(self, number: int) -> None:
        """Holds later computation until the exchanges up to that round are done, and frees their tensors."""
        while self._under_way and self._under_way[0][0] <= number:
            self._shards.relay_stream.wait(self._under_way[0][0])
            self._under_way.popleft()

    def _take(self, own: Pass) -> dict[int, Tensor]:
        number, tensors = self._arrived.pop(own, (-1, {}))
        self._await(number)
        return tensors

    def _carried(self, done: Pass) -> tuple[int, ...]:
        edges, edge = (
            (self._wiring.back, done.stage - 1) if done.backward else (self._wiring.onward, done.stage)
        )
        return edges[edge] if 0 <= edge < len(edges) else ()

    def _input_grad(self, index: int) -> Tensor:
        if index not in self._input_grads:
            self._input_grads[index] = torch.zeros_like(
                self._tensors[index], memory_format=torch.contiguous_format
            )
        return self._input_grads[index]

    def _range(self, microbatch: int) -> range:
        start, stop = (-(-self._rows * i // self._count) for i in (microbatch, microbatch + 1))
        return range(start, stop)

    def _sizes_of(self, microbatch: int) -> list[int]:
        rows = len(self._range(microbatch))
        return [rows if i == self._wiring.batch else n for i, n in enumerate(self._sizes)]

    def _rows_of(self, whole: Tensor, dim: int | None, microbatch: int) -> Tensor:
        if dim is None or self._count == 1:
            return whole
        rows, each = self._range(microbatch), whole.shape[dim] // self._rows
        return whole.narrow(dim, rows.start * each, len(rows) * each)


def _joined(parts: list[Tensor], dim: int | None) -> Tensor:
    """In new memory, since a part may also be saved for backward."""
    if dim is not None:
        return torch.cat(parts, dim).contiguous()
    stacked = torch.stack(parts).contiguous()
    return stacked[0].detach() if len(parts) == 1 else stacked.sum(0, dtype=stacked.dtype)
