"""CUDA's streams on a CPU, as late as they may be: a side stream runs nothing until it is waited for.

So a missing wait gives a wrong number every time. New memory is filled with NaN. It is an error to free
memory that queued work uses, or to touch host memory that a stream has used since the host waited for it.
"""

import collections
import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parcomp.runtime import collectives
from parcomp.runtime import shards as shards_module
from parcomp.runtime.sharded import ShardedTensor
from parcomp.torch_private import pytree

COLLECTIVES = (
    *("all_gather", "all_to_all", "reduce_scatter_mean", "reduce_scatter_sum"),
    *("all_reduce_mean", "all_reduce_sum"),
)


class Race(AssertionError):
    pass


class Borrowed:
    """A tensor as a kernel has it: an address, which keeps nothing alive."""

    def __init__(self, x):
        self.storage, self.dtype = weakref.ref(x.untyped_storage()), x.dtype
        self.layout = x.storage_offset(), x.shape, x.stride()

    def tensor(self):
        if self.storage() is None:
            raise Race("memory was freed before a side stream had finished with it")
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Stream:
    def __init__(self, machine):
        self.machine, self.queue, self.done = machine, collections.deque(), 0
        self.host_memory = weakref.WeakSet()  # used since `synchronize`

    def record_event(self):
        return self, self.done + len(self.queue)

    def wait_event(self, event):
        if self is self.machine.compute:
            Stream.run_until(*event)
        else:
            self.queue.append(functools.partial(Stream.run_until, *event))

    def synchronize(self):
        self.run_until(self.record_event()[1])
        self.host_memory.clear()

    def run_until(self, count):
        while self.done < count:
            with self.machine.using(None):
                self.queue[0]()
            self.queue.popleft()
            self.done += 1

    def defer(self, function, args, kwargs):
        self.host_memory.update(x for x in storages(args) if x in self.machine.host_memory)
        borrowed = pytree.tree_map_only(torch.Tensor, Borrowed, (args, kwargs))

        def run():
            args, kwargs = pytree.tree_map_only(Borrowed, Borrowed.tensor, borrowed)
            function(*args, **kwargs)

        self.machine.deferred += 1
        self.queue.append(run)


def storages(args):
    tensors = (x.local if isinstance(x, ShardedTensor) else x for x in pytree.tree_leaves(args))
    return [x.untyped_storage() for x in tensors if isinstance(x, torch.Tensor)]


class Machine(TorchDispatchMode):
    """The compute stream and the host run at once. `current` is None while queued work is being run."""

    def __init__(self):
        super().__init__()
        self.current = self.compute = Stream(self)
        self.streams, self.host_memory, self.deferred = [], weakref.WeakSet(), 0

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.current is None or op.is_view:
            return op(*args, **kwargs)
        if self.current is not self.compute:
            assert op._schema.is_mutable, f"{op} allocates on a side stream"
            self.current.defer(op, args, kwargs)
            return args[0] if op._schema.returns else None
        if any(x in stream.host_memory for x in storages(args) for stream in self.streams):
            raise Race(f"the host runs {op} on memory that a side stream may still be using")
        result = op(*args, **kwargs)
        if op is torch.ops.aten.empty.memory_format:
            result.view(-1).view(torch.uint8).fill_(255)
        return result

    def collective(self, function, *args):
        if self.current in (None, self.compute):
            function(*args)
        else:
            self.current.defer(function, args, {})


@contextlib.contextmanager
def lazy_streams(model):
    """The model's calls must have been traced before."""
    shards, machine, host_empty = model.forward._shards, Machine(), shards_module.host_empty
    machine.host_memory.update(flats.trained.untyped_storage() for flats in shards.slices if shards.on_host)

    def marked(*args):
        tensor = host_empty(*args)
        machine.host_memory.add(tensor.untyped_storage())
        return tensor

    with contextlib.ExitStack() as stack:

        def patch(*args):
            stack.enter_context(mock.patch.object(*args))

        for side in shards.side_streams:
            machine.streams.append(Stream(machine))
            patch(side, "_stream", machine.streams[-1])
        for name in COLLECTIVES:
            patch(collectives, name, functools.partial(machine.collective, getattr(collectives, name)))
        patch(shards_module, "host_empty", marked)
        patch(torch.cuda, "current_stream", lambda _: machine.current)
        patch(torch.cuda, "set_stream", functools.partial(setattr, machine, "current"))
        with machine:
            yield
    assert machine.deferred, "nothing ran on a side stream"
