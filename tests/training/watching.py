"""Ways to see what a compiled model does: its traces, its collectives, its kernels and its memory."""

import contextlib
import gc
import importlib
import re
from unittest import mock

import torch
import torch.distributed as dist

from parcomp.runtime.joining import ROLL

COLLECTIVES = {
    "gather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_reduce": ("all_reduce",),
}


@contextlib.contextmanager
def wrapping(owner, names, wrapper):
    """Route each of `owner`'s functions in `names` through `wrapper(function, *args, **kwargs)`."""

    def wrap(function):
        return lambda *args, **kwargs: wrapper(function, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in names:
            if hasattr(owner, name):  # the collectives' names depend on the version of torch
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


@contextlib.contextmanager
def collectives(kind):
    """Yields a list that gains the largest tensor of each collective of this kind that opens no turn."""
    seen = []

    def record(function, *args, **kwargs):
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if getattr(kwargs.get("group"), "group_desc", None) != ROLL:
            seen.append(max(tensors, key=torch.numel))
        return function(*args, **kwargs)

    with wrapping(dist, COLLECTIVES[kind], record):
        yield seen


def calls_to(module, name):
    """A context that yields a mock, whose `call_count` counts the calls to the function."""
    owner = importlib.import_module(module)
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def traces():
    return calls_to("parcomp.tracing", "capture")


def storage_bytes(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


def live_bytes():
    """The memory of every plain CPU tensor that Python can reach."""
    gc.collect()
    plain = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return storage_bytes(x for x in plain if x.is_cpu and x.layout == torch.strided)


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def percentage_split(model):
    """Of the weights, by tensor parallelism."""
    return float(re.search(r"([\d.]+)% of the weights are split", model.generated_code)[1])
