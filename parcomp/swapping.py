"""Puts compile's tensors in the place of a model's own, and refuses a call that would read the old ones.

A model can reach a tensor where no swap can follow: through a closure, a global, a tuple or a view. A trace
takes that for a constant, which has no gradient and keeps its value when the weights change.
A call is refused too where it needs a trait of the old tensors that the new ones lack, such as shared memory.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from parcomp.errors import TraceError
from parcomp.ir.graph import placeholders
from parcomp.ir.program import Kind, Trace
from parcomp.trace.signature import overrides_functions

# For each compiled model, the tensors that it had before and their memory, while anything holds them.
_old: WeakKeyDictionary[nn.Module, WeakIdKeyDictionary] = WeakKeyDictionary()


class _Loss(NamedTuple):
    """A trait of a model's own tensors that compile's lack."""

    names: set[str]
    when: Literal["used", "written", "only read"]  # what a call does with one of them, for it to matter
    message: str


_lost: WeakKeyDictionary[nn.Module, list[_Loss]] = WeakKeyDictionary()


def swap_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Puts each new tensor wherever its name's old one was, so ties are kept."""
    old = WeakIdKeyDictionary()
    old.update(_by_memory(_registered(model)).items())
    old.update((tensor, name) for name, tensor in _registered(model))
    _old[model], _lost[model] = old, list(_losses(model))
    new = {id(tensor): tensors[name] for name, tensor in _registered(model)}
    for name, tensor in _registered(model):
        # Marks that other libraries put on a tensor, such as one that exempts it from weight decay.
        marks = {k: x for k, x in vars(tensor).items() if isinstance(tensor, nn.Parameter) or k[0] != "_"}
        vars(tensors[name]).update(marks | vars(tensors[name]))
    for module in model.modules():
        # Among its attributes are the dictionaries of parameters and of buffers.
        for holder in (vars(module), *vars(module).values()):
            if type(holder) in (dict, OrderedDict):
                holder.update({key: new[id(x)] for key, x in holder.items() if id(x) in new})
            elif type(holder) is list:
                holder[:] = [new.get(id(x), x) for x in holder]


@contextmanager
def old_tensors_uncopied(model: nn.Module) -> Iterator[None]:
    """Tracing copies the model, and `check_constants` would not know a view in a copy of its memory."""
    kept = list(_owners(model))
    for each in kept:
        vars(each)["__deepcopy__"] = lambda memo, same=each: same
    try:
        yield
    finally:
        for each in kept:
            del vars(each)["__deepcopy__"]


def check_constants(model: nn.Module, trace: Trace) -> None:
    """None may lie in the memory of a parameter or a buffer, from before compile or since."""
    owners = _owners(model)
    # An attribute is known by its path too: the trace may hold a copy on the CPU, or one from the cache.
    views = {
        f"{prefix}.{key}".removeprefix("."): owners.get(_memory(value))
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) is Tensor
    }
    for source in (node.meta["source"] for node in placeholders(trace.graph)):
        if source.constant is None:
            continue
        # An attribute is copied for tracing, so it is known by its path.
        if name := owners.get(_memory(source.constant)) or views.get(source.name):
            raise TraceError(
                f"the model reads {name} through a closure, a global, a view or another object, where it "
                "would get no gradient and keep its present value. Read it in a method, as an attribute of "
                "its module."
            )


def check_registered(model: nn.Module, trace: Trace) -> None:
    """A call may not depend on what compile's parameters and buffers lack."""
    sources = (node.meta["source"] for node in placeholders(trace.graph))
    used = {x.name for x in sources if x.kind in (Kind.PARAMETER, Kind.BUFFER)}
    written = {x.name for x in trace.updated if x.kind is Kind.BUFFER}
    uses = {"used": used, "written": written, "only read": used - written}
    for names, when, message in (*_lost.get(model, ()), *_losses(model)):
        if names & uses[when]:
            raise TraceError(message)


def _losses(model: nn.Module) -> Iterator[_Loss]:
    for name, buffer in model.named_buffers():
        # One that forward updates is a statistic, such as a codebook's average that began as its clone.
        if buffer.requires_grad:
            yield _Loss({name}, "only read", needs_gradient(name))
        if overrides_functions(buffer):
            message = (
                f"the buffer {name} is a {type(buffer).__name__}, whose __torch_function__ a graph would not "
                "call. Register a plain tensor."
            )
            yield _Loss({name}, "used", message)
    sharing = defaultdict(list)
    for name, tensor in _registered(model):
        if (memory := _memory(tensor)) is not None and (span := _span(tensor)):
            sharing[memory].append((span.start, span.stop, name, tensor.requires_grad))
    for members in map(sorted, sharing.values()):
        for at, (_, stop, one, trains) in enumerate(members):
            for _, _, other, trains_too in members[at + 1 : bisect_left(members, (stop,))]:
                message = (
                    f"{one} and {other} share memory, and in a compiled model neither would see the other "
                    "change. Register one tensor and take views of it in forward, or clone one of them."
                )
                yield _Loss({one, other}, "used" if trains or trains_too else "written", message)


def needs_gradient(buffer: str) -> str:
    return (
        f"the buffer {buffer} requires a gradient, and a compiled model gives its buffers none. Detach it, "
        "make it a parameter, or pass it as an argument."
    )


def _span(tensor: Tensor) -> range | None:
    """The bytes of its memory that a tensor fills, unless it leaves gaps in which another may lie."""
    extent = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + extent) * size) if 0 < extent <= tensor.numel() else None


def _registered(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _owners(model: nn.Module) -> dict[object, str]:
    """Parameters' and buffers' names by their memory. One from before compile is a key itself too."""
    return dict(_old.get(model, {}).items()) | _by_memory(_registered(model))


def _by_memory(named: Iterable[tuple[str, Tensor]]) -> dict[object, str]:
    return {memory: name for name, tensor in named if (memory := _memory(tensor)) is not None}


def _memory(tensor: Tensor) -> torch.UntypedStorage | None:
    """A sharded or a sparse tensor has none of its own."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_plain else None
