"""The `forward` of a compiled model: finds the program for a call, compiling one if none holds, and runs it."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import nn

from parcomp import pipeline
from parcomp.codegen.module import emit, load
from parcomp.errors import ParcompError, PlanError
from parcomp.ir.graph import results
from parcomp.ir.program import Kind, Source, Trace
from parcomp.ir.sizes import Dimension
from parcomp.passes.labels import Counter, label_counter
from parcomp.plan import Plan
from parcomp.runtime import collectives
from parcomp.runtime.call import Executable, run
from parcomp.runtime.logits import UnbuiltLogits
from parcomp.runtime.shards import Shards
from parcomp.runtime.storage import Storage
from parcomp.torch_private import shape_config
from parcomp.trace.capture import capture
from parcomp.trace.settings import Structure, settings
from parcomp.trace.signature import NUM_ITEMS, Call, Returned
from parcomp.trace.skeleton import Installed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

_MANY_TRACES = 16
_MOST_KEPT = 64


@dataclass(frozen=True)
class Variant:
    """The program for one call signature, over the sizes for which it `holds`."""

    executable: Executable
    sources: tuple[Source, ...]
    constants: Mapping[Source, torch.Tensor]
    dimensions: tuple[Dimension, ...]
    free: Mapping[sympy.Symbol, Dimension]
    fixed: tuple[tuple[int, int, int], ...]  # (input, dim, size) for every other dimension
    guard: Callable[..., bool]
    returned: Returned
    built: tuple[bool, ...]  # for each tensor that the model returns
    count_labels: Counter | None

    def sizes(self, tensors: Sequence[torch.Tensor]) -> dict[sympy.Symbol, int]:
        return {symbol: tensors[d.input].shape[d.dim] for symbol, d in self.free.items()}

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        varying = (tensors[d.input].shape[d.dim] for d in self.dimensions)
        return all(tensors[i].shape[dim] == n for i, dim, n in self.fixed) and self.guard(*varying)


@contextmanager
def _compiling(device: torch.device) -> Iterator[None]:
    """Sizes 0 and 1 are not assumed away, so that a model's branch on them becomes a condition of the trace."""
    grad = torch.is_grad_enabled()
    with (
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def trace_call(model: nn.Module, call: Call, plan: Plan, device: torch.device) -> tuple[Trace, Returned]:
    with _compiling(device):
        trace, returned = capture(model, call, DTYPES[plan.precision])
        return pipeline.prepare(trace, plan, training=model.training and torch.is_grad_enabled()), returned


def build_variant(
    model: nn.Module,
    call: Call,
    traced: tuple[Trace, Returned],
    storage: Storage,
    plan: Plan,
    device: torch.device,
) -> Variant:
    trace, returned = traced
    with _compiling(device):
        schedule = pipeline.lower(trace, storage, plan)
        choices = ", ".join(f"{f}={getattr(plan, f)}" for f in ("shard", "precision", "recompute", "kernels"))
        title = f"{type(model).__name__}({', '.join(dict.fromkeys(call.tensor_names))}) with {choices}"
        executable = load(emit(schedule, title, device.type), schedule.program)
        sources = tuple(value.source for value in schedule.program.inputs if value.source)
        constants = {s: s.constant.to(device) for s in sources if s.constant is not None}
    varying = {(d.input, d.dim) for d in trace.symbols.dimensions}
    fixed = [
        (i, dim, n)
        for i, t in enumerate(call.tensors)
        for dim, n in enumerate(t.shape)
        if (i, dim) not in varying
    ]
    outputs = results(trace.graph)
    built = tuple(x is not None for x in outputs[: len(outputs) - len(trace.updated)])
    return Variant(
        executable, sources, constants, trace.symbols.dimensions, trace.symbols.free(), tuple(fixed), trace.symbols.guard(),
        returned, built, label_counter(trace),
    )  # fmt: skip


def check_limits(call: Call, plan: Plan) -> None:
    if call.main is None:
        return
    for field, size in zip(("batch", "seq_len"), call.tensors[call.main].shape, strict=False):
        if (limit := getattr(plan, field)) is not None and size > limit:
            raise PlanError(
                f"{field}={limit} is declared, and {call.tensor_names[call.main]} has shape "
                f"{list(call.tensors[call.main].shape)}. Declare {field}={size} or more, or none."
            )


class Dispatcher(Installed):
    def __init__(self, model: nn.Module, plan: Plan, shards: Shards) -> None:
        self._model, self._plan, self._shards = model, plan, shards
        self.replaced = vars(model).get("forward")
        self.__signature__ = inspect.signature(model.forward)
        self.__name__ = "forward"
        self._structure = Structure(model)
        self._variants: list[tuple[Hashable, object, Variant]] = []  # the latest used comes first
        self._traces = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shards, model = self._shards, self._model
        call = Call.of(self.__signature__, args, kwargs)
        self._check_autocast()
        variant = self._variant(call)
        vars(model)["generated_code"] = variant.executable.source
        tensors = call.tensors
        inputs = []
        for source in variant.sources:
            if source.kind is Kind.BUFFER:
                inputs.append(model.get_buffer(source.name))
            else:
                inputs.append(
                    variant.constants[source]
                    if source.constant is not None
                    else tensors[source.index].to(shards.device)
                )
        outputs = iter(run(variant.executable, shards, inputs, list(variant.sizes(tensors).values())))
        return variant.returned.rebuild(
            [next(outputs) if built else UnbuiltLogits() for built in variant.built]
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ParcompError(
            "a compiled model cannot be copied or pickled. Copy the model first, and compile each."
        )

    def num_items(self, micro_batches: Sequence[Any]) -> torch.Tensor:
        """Labelled tokens over all micro-batches and data ranks, divided by the number of data ranks."""
        if isinstance(micro_batches, Mapping) or not isinstance(micro_batches, Sequence):
            raise ParcompError(
                f"num_items takes a list of micro-batches, not a {type(micro_batches).__name__}"
            )
        world = self._shards.mesh.world
        total = torch.zeros((), dtype=torch.int64, device=world.device)
        for batch in micro_batches:
            total += self._count(batch)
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

    def remember(self, call: Call, variant: Variant) -> None:
        self._variants.insert(0, (call.key(), settings(self._structure.modules), variant))
        del self._variants[_MOST_KEPT:]

    def _count(self, batch: Any) -> torch.Tensor:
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
        return variant.count_labels(call.tensors, variant.sizes(call.tensors), self._shards.device)

    def _variant(self, call: Call) -> Variant:
        self._structure.check()
        check_limits(call, self._plan)
        key, state, tensors = call.key(), settings(self._structure.modules), call.tensors
        for position, (known_key, known_state, variant) in enumerate(self._variants):
            if known_key == key and variant.holds(tensors) and known_state == state:
                self._variants.insert(0, self._variants.pop(position))
                return variant
        self._traces += 1
        if self._traces == _MANY_TRACES:
            warnings.warn(
                f"parcomp is tracing this model for the {_MANY_TRACES}th time. A Python number that changes "
                "between calls, as an argument or an attribute, needs a trace for each value: make it a tensor.",
                stacklevel=2,
            )
        model, plan, shards = self._model, self._plan, self._shards
        traced = trace_call(model, call, plan, shards.device)
        variant = build_variant(model, call, traced, shards.storage, plan, shards.device)
        self.remember(call, variant)
        return variant

    def _check_autocast(self) -> None:
        kind = self._shards.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != self._shards.compute_dtype:
            raise PlanError(
                f"the call is under autocast to {torch.get_autocast_dtype(kind)}, and the plan has "
                f"precision={self._plan.precision!r}. The plan decides: remove the autocast."
            )
