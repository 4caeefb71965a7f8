"""Puts compile's tensors in the place of a model's own, and refuses a call that would read the old ones.

A model can reach a tensor where no swap can follow: through a closure, a global, a tuple or a view. A trace
takes that for a constant, which has no gradient and keeps its value when the weights change.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from parcomp.errors import TraceError
from parcomp.ir.graph import placeholders
from parcomp.ir.program import Trace

# For each compiled model, the tensors that it had before and that something still holds, with their names.
_old: WeakKeyDictionary[nn.Module, WeakIdKeyDictionary] = WeakKeyDictionary()


def swap_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Puts each new tensor wherever its name's old one was, so ties are kept."""
    old = WeakIdKeyDictionary()
    old.update((view, name) for _, name, view in _views(model))
    old.update((tensor, name) for name, tensor in _registered(model))
    _old[model] = old
    new = {id(tensor): tensors[name] for name, tensor in _registered(model)}
    for name, parameter in model.named_parameters():
        # Marks that other libraries put on a parameter, such as one that exempts it from weight decay.
        vars(tensors[name]).update(vars(parameter) | vars(tensors[name]))
    for module in model.modules():
        # Among its attributes are the dictionaries of parameters and of buffers.
        for holder in (vars(module), *vars(module).values()):
            if type(holder) in (dict, OrderedDict):
                holder.update({key: new[id(x)] for key, x in holder.items() if id(x) in new})
            elif type(holder) is list:
                holder[:] = [new.get(id(x), x) for x in holder]


@contextmanager
def old_tensors_uncopied(model: nn.Module) -> Iterator[None]:
    """Tracing copies the model, and `check_constants` would not know the copy of an old tensor."""
    tensors = list(_old.get(model, ()))
    for tensor in tensors:
        vars(tensor)["__deepcopy__"] = lambda memo, same=tensor: same
    try:
        yield
    finally:
        for tensor in tensors:
            del vars(tensor)["__deepcopy__"]


def check_constants(model: nn.Module, trace: Trace) -> None:
    """None may lie in the memory of a parameter or a buffer, from before compile or since."""
    old = ((name, tensor) for tensor, name in _old.get(model, {}).items())
    owners = _by_memory([*old, *_registered(model)])
    views = {path: name for path, name, _ in _views(model)}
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


def _registered(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _views(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Plain attributes that lie in a parameter's memory, as its `.data` does: (path, parameter, tensor)."""
    owners, old = _by_memory(model.named_parameters()), _old.get(model, WeakIdKeyDictionary())
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            if type(value) is Tensor and (name := owners.get(_memory(value)) or old.get(value)):
                yield f"{prefix}.{key}".removeprefix("."), name, value


def _by_memory(named: Iterable[tuple[str, Tensor]]) -> dict[object, str]:
    return {memory: name for name, tensor in named if (memory := _memory(tensor)) is not None}


def _memory(tensor: Tensor) -> torch.UntypedStorage | None:
    """A sharded or a sparse tensor has none of its own."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_plain else None
