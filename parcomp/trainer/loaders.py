"""Deals a data loader's batches out to the data ranks, so that together they read what one process would.

accelerate fills a short last batch with rows from the start, which then count twice. Here a rank gets fewer
rows; one that would get none gets a filler, which keeps it in step and counts for nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info

from parcomp.checkpoint.generators import generators
from parcomp.errors import ParcompError
from parcomp.runtime.draws import mix, seeded

_KEPT = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)


class Batch(dict[str, Any]):
    rows: int | None = None  # how many of them count: 0 in a filler


@dataclass(frozen=True)
class _Filler:
    value: Any


@dataclass(frozen=True)
class _Seat:
    rank: int
    size: int
    drop_last: bool

    def deal(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """This rank's of every `size` batches."""
        remaining = iter(batches)
        while group := list(itertools.islice(remaining, self.size)):
            if len(group) == self.size or not self.drop_last:
                yield group[self.rank] if self.rank < len(group) else [_Filler(group[0][0])]

    def count(self, batches: int) -> int:
        return batches // self.size if self.drop_last else -(-batches // self.size)


class DealtLoader(DataLoader[Any]):
    """Nothing but `set_epoch` is its own, since a resumed Trainer rebuilds it as a plain DataLoader."""

    def __init__(self, loader: DataLoader[Any], rank: int, size: int, seed: int) -> None:
        if loader.batch_sampler is None:
            raise ParcompError("cannot deal out a DataLoader with batch_size=None. Let it make the batches.")
        self.whole, self._rank, self._seed = loader.dataset, rank, seed
        seat = _Seat(rank, size, getattr(loader.batch_sampler, "drop_last", False))
        options = {name: getattr(loader, name) for name in _KEPT}
        start = loader.worker_init_fn
        if isinstance(start, functools.partial) and "rank" in start.keywords:
            start = functools.partial(start, rank=rank)  # The ranks that share a batch must mask it alike.
        options |= {"worker_init_fn": start, "generator": torch.Generator()}
        collate = functools.partial(_collate, loader.collate_fn)
        if isinstance(loader.dataset, IterableDataset):
            assert loader.batch_size is not None
            stream = _Stream(loader.dataset, loader.batch_size, seat, seed)
            super().__init__(stream, loader.batch_size, collate_fn=collate, **options)
        else:
            order = _Order(loader.batch_sampler, seat, seed)
            super().__init__(_Rows(loader.dataset), batch_sampler=order, collate_fn=collate, **options)
        self._seed_workers(0)

    def set_epoch(self, epoch: int) -> None:
        self._seed_workers(epoch)
        for part in (self.batch_sampler, self.dataset, self.whole):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def _seed_workers(self, epoch: int) -> None:
        assert self.generator is not None
        self.generator.manual_seed(mix(self._seed, self._rank, epoch))


def _collate(collate: Callable[[list[Any]], Any], rows: list[Any]) -> Batch:
    is_filler = isinstance(rows[0], _Filler)
    collated = collate([rows[0].value] if is_filler else rows)
    if not isinstance(collated, Mapping):
        raise ParcompError(f"the data collator returns a {type(collated).__name__}. Return a dict of inputs.")
    batch = Batch(collated)
    batch.rows = 0 if is_filler else len(rows)
    return batch


class _Order:
    """This rank's batches of indices. The order depends on the seed and the epoch alone."""

    def __init__(self, batches: Any, seat: _Seat, seed: int) -> None:
        self._batches, self._seat, self._seed, self._epoch = batches, seat, seed, 0
        self._sampler = getattr(batches, "sampler", None)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in (self._batches, self._sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def __len__(self) -> int:
        return self._seat.count(len(self._batches))

    def __iter__(self) -> Iterator[list[Any]]:
        seed = self._seed + self._epoch
        if isinstance(self._sampler, RandomSampler):  # The order that the stock Trainer has.
            self._sampler.generator = torch.Generator().manual_seed(seed)
        # Other samplers shuffle with the default generator, on their first step.
        with seeded(seed, torch.device("cpu")):
            batches = iter(self._batches)
            first = list(itertools.islice(batches, 1))
        return self._seat.deal(itertools.chain(first, batches))


class _Rows(torch.utils.data.Dataset[Any]):
    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __len__(self) -> int:
        return len(self.whole)

    def __getitem__(self, index: Any) -> Any:
        return _Filler(self.whole[index.value]) if isinstance(index, _Filler) else self.whole[index]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        at_once = not isinstance(indices[0], _Filler) and getattr(self.whole, "__getitems__", None)
        return at_once(indices) if at_once else [self[index] for index in indices]


class _Stream(IterableDataset[Any]):
    """Every rank reads the whole stream, and collates its own rows."""

    def __init__(self, whole: Any, rows: int, seat: _Seat, seed: int) -> None:
        self.whole, self._rows, self._seat, self._seed, self._epoch = whole, rows, seat, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        """Whole batches, alike on all ranks. Of a stream without a length it raises what `len` does."""
        batches, rest = divmod(len(self.whole), self._rows)
        return self._rows * self._seat.count(batches + bool(rest and not self._seat.drop_last))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        seed = mix(self._seed, self._epoch, None if worker is None else worker.id)
        self._epoch += 1  # A persistent worker has a copy, which is not told.
        return itertools.chain.from_iterable(_drawing_apart(self._seat.deal(self._batches()), seed))

    def _batches(self) -> Iterator[list[Any]]:
        rows = iter(self.whole)
        batches = iter(lambda: list(itertools.islice(rows, self._rows)), [])
        yield from (batch for batch in batches if len(batch) == self._rows or not self._seat.drop_last)


def _drawing_apart(batches: Iterator[list[Any]], seed: int) -> Iterator[list[Any]]:
    """Reads under global generators that only the reading advances, so all ranks shuffle a stream alike."""
    hosts = [generator for name, generator in generators().items() if name != "cuda"]

    def swap(states: list[Any]) -> list[Any]:
        before = [generator.get() for generator in hosts]
        for generator, state in zip(hosts, states, strict=True):
            generator.set(state)
        return before

    outer = [generator.get() for generator in hosts]
    for generator in hosts:
        generator.seed(seed)
    own = swap(outer)
    while True:
        outer = swap(own)
        try:
            batch = next(batches, None)
        finally:
            own = swap(outer)
        if batch is None:
            return
        yield batch
