"""What a checkpoint holds, and where each chunk of each tensor lies.

A large job has a million chunks. So they are in one table of integers for each tensor, and a rank reads only
the tables of tensors that it has a part of.
"""

import array
import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from parcomp.atomic import new_file
from parcomp.checkpoint.files import Span, damaged, read_span, write_tensors
from parcomp.checkpoint.manifest import CHUNKS, INDEX, rank_file, read_manifest
from parcomp.checkpoint.values import DTYPES
from parcomp.errors import CheckpointError

# A table's row: the rank whose file has the chunk, its first byte there, its CRC-32, its offsets, its sizes.
_LEADING = 3
Region = tuple[Sequence[int], Sequence[int]]  # offsets and sizes


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    span: Span


def write_index(
    data: Path, index: dict[str, Any], reports: Iterable[dict[str, Any]], beat: Callable[[], None]
) -> tuple[str, dict[str, int]]:
    """Adds each rank's report of its file to `index`. Returns the index's digest, and every file's size."""
    tensors, headers, sizes = index["tensors"], {}, {}
    rows = {name: array.array("q") for name in tensors}
    for rank, report in enumerate(reports):
        beat()
        headers[rank_file(rank)], sizes[rank_file(rank)] = report["header"], report["size"]
        for name, chunks in report["chunks"].items():
            for chunk in chunks:
                rows[name].extend((rank, *chunk))
    tables = {}
    for name, numbers in rows.items():
        shape = tensors[name]["shape"]
        table = np.asarray(numbers, np.int64).reshape(-1, _LEADING + 2 * len(shape))
        if (written := table[:, _LEADING + len(shape) :].prod(axis=1).sum()) != math.prod(shape):
            raise CheckpointError(
                f"the ranks hold {written} elements of {name}, which has {math.prod(shape)}. "
                "Every rank must save the same compiled model."
            )
        tables[name] = torch.from_numpy(table)
    headers[CHUNKS], spans = write_tensors(data / CHUNKS, tables, beat)
    located = {name: tensors[name] | {"chunks": spans[name]} for name in tensors}
    text = json.dumps(index | {"tensors": located, "headers": headers}, separators=(",", ":")).encode()
    with new_file(data / INDEX) as append:
        append(text)
    return hashlib.sha256(text).hexdigest(), sizes | {
        CHUNKS: (data / CHUNKS).stat().st_size,
        INDEX: len(text),
    }


class Index:
    """A checkpoint, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_manifest(path)
        self.data = path / self.manifest.data
        with self.reading():
            self.manifest.check_sizes(path, [INDEX, CHUNKS])
            text = (self.data / INDEX).read_bytes()
            if hashlib.sha256(text).hexdigest() != self.manifest.index_sha256:
                raise damaged(self.data / INDEX, "its checksum is wrong")
            index = json.loads(text)
            self.world_size: int = index["world_size"]
            self.data_ranks: list[int] | None = index["data_ranks"]
            self.entries: dict[str, dict[str, Any]] = index["entries"]
            self.generators: dict[str, dict[str, Any]] = index["generators"]
            self.tensors: dict[str, dict[str, Any]] = index["tensors"]
            self.versions: dict[str, str] = index["versions"]
            self._headers: dict[str, list[int]] = index["headers"]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Checksums catch accidents. This is for files that are not what the format says, with right ones."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename or self.path}: {error.strerror}") from error
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(self.path, f"its index is malformed ({error!r})") from error

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self.tensors[name]["dtype"]]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name]["shape"])

    def check_files(self, rank: int = 0, size: int = 1) -> None:
        """This rank's turn of the files are there, with their sizes and headers."""
        for name in sorted(self._headers)[rank::size]:
            self.manifest.check_sizes(self.path, [name])
            with (self.data / name).open("rb") as file:
                read_span(file, Span(*self._headers[name]), "its header")

    def chunks(self, name: str, regions: Iterable[Region] | None = None) -> list[Chunk]:
        """Those that overlap any of `regions`, or all."""
        dims, itemsize = len(self.shape(name)), self.dtype(name).itemsize
        with (self.data / CHUNKS).open("rb") as file:
            data = read_span(file, Span(*self.tensors[name]["chunks"]), f"the table of {name}")
        table = data.numpy().view(np.int64).reshape(-1, _LEADING + 2 * dims)
        if regions is not None:
            starts = table[:, _LEADING : _LEADING + dims]
            stops, wanted = starts + table[:, _LEADING + dims :], np.zeros(len(table), bool)
            for offsets, sizes in regions:
                wanted |= ((starts < np.add(offsets, sizes)) & (stops > np.array(offsets))).all(axis=1)
            table = table[wanted]
        return [
            Chunk(tuple(box[:dims]), tuple(box[dims:]), rank, Span(at, math.prod(box[dims:]) * itemsize, crc))
            for rank, at, crc, *box in table.tolist()
        ]
