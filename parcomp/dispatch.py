"""The `forward` of a compiled model: finds or compiles the program for a call, and runs it."""

import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError, PlanError, TraceError
from parcomp.executables import Run
from parcomp.ir.program import Kind, Source
from parcomp.plan import Plan
from parcomp.runtime import collectives
from parcomp.runtime.call import run
from parcomp.runtime.logits import UnbuiltLogits
from parcomp.runtime.passes import explaining
from parcomp.runtime.replays import Replays
from parcomp.runtime.shards import Shards
from parcomp.runtime.shortage import Forecast, Predicted
from parcomp.runtime.staged_call import StagedExecutable, run_staged
from parcomp.runtime.turns import before_turn, turn
from parcomp.swapping import needs_gradient
from parcomp.target import Target
from parcomp.trace.signature import NUM_ITEMS, Call
from parcomp.trace.skeleton import Installed
from parcomp.trace.state import State
from parcomp.tracing import trace_call
from parcomp.variant import Variant, build_variant

_MANY_TRACES = 16
_MOST_KEPT = 64

_generating = threading.Lock()


@contextmanager
def excluding_calls() -> Iterator[None]:
    """For generation, in which ranks are out of step: any other collective would meet the wrong one."""
    if not _generating.acquire(blocking=False):
        raise _busy()
    try:
        yield
    finally:
        _generating.release()


def _busy() -> ParcompError:
    return ParcompError(
        "a compiled model was called while generate was running, from a logits processor, a stopping "
        "criterion or another thread. Ranks are out of step there: use a plain model, or call it afterwards."
    )


def check_limits(call: Call, plan: Plan) -> None:
    if call.main is None:
        return
    for field, size in zip(("batch", "seq_len"), call.tensors[call.main].shape, strict=False):
        if (limit := getattr(plan, field)) is not None and size > limit:
            raise PlanError(
                f"{field}={limit} is declared, and {call.tensor_names[call.main]} has shape "
                f"{list(call.tensors[call.main].shape)}. Declare {field}={size} or more, or none."
            )


def _check_writable(source: Source, tensors: Sequence[torch.Tensor]) -> None:
    """The trace took inputs to be contiguous and apart from each other, which decides who sees a write."""
    tensor, others = tensors[source.index], (*tensors[: source.index], *tensors[source.index + 1 :])
    memory = tensor.untyped_storage()
    if not tensor.is_contiguous() or any(other.untyped_storage() is memory for other in others):
        raise ParcompError(
            f"the model writes in place to {source.name}, which is not contiguous or shares memory with "
            "another argument. Pass a contiguous clone of it."
        )


def _predicted(ran: Run, accumulate: int) -> Predicted:
    memory = ran.executables.estimate(ran, accumulate).memory
    return Predicted(memory.at_peak, memory.peak_at)


class Dispatcher(Installed):
    def __init__(self, model: nn.Module, target: Target, shards: Shards) -> None:
        self._model, self._target, self._plan, self._shards = model, target, target.plan, shards
        self.replaced = vars(model).get("forward")
        self.__signature__ = inspect.signature(model.forward)
        self.__name__ = "forward"
        self._state = State(model)
        self._variants: list[tuple[object, object, Variant]] = []  # the latest used comes first
        self._traces = 0
        self._forecast: Forecast | None = None
        self._replays = Replays(shards)
        self.draws = shards.draw
        self._watchers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _generating.locked():
            raise _busy()
        with before_turn():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shards, model = self._shards, self._model
        call = Call.of(self.__signature__, args, kwargs)
        self._check_autocast()
        variant = self._variant(call)
        sizes = variant.domain.sizes(call.shapes)
        has_gradients = shards.has_gradients
        tensors = call.tensors
        if variant.shortcuts and (shortcut := variant.shortcuts.take(tensors, sizes, has_gradients)):
            variant, tensors, sizes, executable = shortcut
        else:
            executable = variant.executables.at(sizes, has_gradients)
        vars(model)["generated_code"] = executable.source
        ran = variant.executables.run_of(executable, sizes, replayed=False)
        predict = functools.partial(_predicted, ran, max(self._plan.accumulate, 1 + has_gradients))
        if any(executable.reached_parameters):
            self._forecast = Forecast(predict, self._plan, shards.device)
        with explaining(shards, predict):
            inputs = [self._input(source, variant, tensors) for source in variant.sources]
        written = {i: variant.sources[i] for i in executable.updated}
        written = {i: source for i, source in written.items() if source.kind is Kind.INPUT}
        for source in written.values():
            _check_writable(source, call.tensors)
        numbers = tuple(sizes.values())
        playback = self._replays.begin(
            (executable.forward, numbers), lambda: variant.executables.replayable(executable, sizes)
        )
        ran = ran._replace(replayed=playback is not None)
        if isinstance(executable, StagedExecutable):
            results = run_staged(executable, shards, inputs, numbers, predict)
        else:
            results = run(executable, shards, inputs, numbers, playback, predict)
        for watcher in self._watchers:
            watcher.watch(call, ran, results)
        outputs = iter(results)
        for i, source in written.items():
            if inputs[i] is not tensors[source.index]:
                tensors[source.index].copy_(inputs[i])
        return variant.returned.rebuild(
            [next(outputs) if built else UnbuiltLogits() for built in variant.built]
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ParcompError(
            "a compiled model cannot be copied or pickled. Copy the model first, and compile each."
        )

    def _input(self, source: Source, variant: Variant, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        if source.kind is Kind.BUFFER:
            buffer = self._model.get_buffer(source.name)
            if buffer.requires_grad and torch.is_grad_enabled():
                raise TraceError(needs_gradient(source.name))
            return buffer
        if source.constant is not None:
            return variant.constants[source]
        return tensors[source.index].to(self._shards.device)

    def num_items(self, micro_batches: Sequence[Any]) -> torch.Tensor:
        """Labelled tokens over all micro-batches and data ranks, divided by the number of data ranks."""
        if isinstance(micro_batches, Mapping) or not isinstance(micro_batches, Sequence):
            raise ParcompError(
                f"num_items takes a list of micro-batches, not a {type(micro_batches).__name__}"
            )
        world = self._shards.mesh.world
        total = torch.zeros((), dtype=torch.int64, device=world.device)
        with before_turn():
            for batch in micro_batches:
                total += self.count_labels(batch)
        with turn("num_items"):
            collectives.all_reduce_sum(total, world.group)
        if total.item() == 0:
            warnings.warn("no rank has a labelled token in this batch, so its gradient is zero", stacklevel=2)
            total += world.size
        return (total.double() / world.size).float()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward inside this leaves the all-reduce across replicas to the next one outside it."""
        before, self._shards.syncing = self._shards.syncing, False
        try:
            yield
        finally:
            self._shards.syncing = before

    def watch(self, watcher: Any) -> Target:
        """Shows each call to its `watch`, for as long as it lives. Returns what calls are compiled for."""
        self._watchers.add(watcher)
        return self._target

    def remember(self, call: Call, variant: Variant) -> None:
        self._variants.insert(0, (call.key(), self._state.read(), variant))
        del self._variants[_MOST_KEPT:]

    def count_labels(self, batch: Any) -> torch.Tensor:
        """The targets of the model's own cross-entropy in one micro-batch. It does not communicate."""
        args, kwargs = ((), dict(batch)) if isinstance(batch, Mapping) else (batch, {})
        declared = self.__signature__.parameters.values()
        if any(p.name == NUM_ITEMS or p.kind is p.VAR_KEYWORD for p in declared):
            # As the training call will be, so that one trace serves both.
            kwargs[NUM_ITEMS] = 1.0
        call = Call.of(self.__signature__, args, kwargs)
        variant = self._variant(call)
        if variant.count_labels is None:
            raise ParcompError(
                "num_items counts the targets of the model's own cross-entropy, and this call computes none. "
                "Include the labels in each micro-batch."
            )
        return variant.count_labels(call.tensors, variant.domain.sizes(call.shapes), self._shards.device)

    def _variant(self, call: Call) -> Variant:
        key, state, shapes = call.key(), self._state.read(), call.shapes
        check_limits(call, self._plan)
        for position, (known_key, known_state, variant) in enumerate(self._variants):
            holds = known_key == key and variant.domain.holds(shapes)
            if holds and (known_state is state or known_state == state):
                del self._variants[position]
                self._variants.insert(0, (key, state, variant))
                return variant
        self._traces += 1
        if self._traces == _MANY_TRACES:
            warnings.warn(
                f"parcomp is tracing this model for the {_MANY_TRACES}th time. A Python number that changes "
                "between calls, as an argument or an attribute, needs a trace for each value. "
                "Make it a tensor.",
                stacklevel=2,
            )
        traced = trace_call(self._model, call, self._plan, self._shards.device)
        variant = build_variant(self._model, call, *traced, self._target)
        self.remember(call, variant)
        return variant

    def _check_autocast(self) -> None:
        kind = self._shards.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != self._shards.compute_dtype:
            raise PlanError(
                f"the call is under autocast to {torch.get_autocast_dtype(kind)}, and the plan has "
                f"precision={self._plan.precision!r}. The plan decides: remove the autocast."
            )


def dispatcher_of(model: object) -> Dispatcher | None:
    """None for anything but a compiled model."""
    forward = vars(model).get("forward") if isinstance(model, nn.Module) else None
    return forward if isinstance(forward, Dispatcher) else None
