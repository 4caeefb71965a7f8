"""Reads regions of the tensors in a safetensors file, and writes such a file, a chunk at a time.

The safetensors library validates a file, and is not used for the data: it maps the file, so that every page
touched stays resident, and it writes only tensors that are all in memory at once.
"""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import safetensors
import torch

from parcomp.atomic import new_file
from parcomp.errors import CheckpointError
from parcomp.pretrained.deferred import Deferred, Memo, Offsets, chunks, shifted, staging

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
_SAMPLE_BYTES = 4096


class TensorFile:
    """`digest` tells files apart by their header and the last of their values."""

    def __init__(self, path: Path, memo: Memo) -> None:
        self.path = path
        try:
            with FileIO(path) as file, safetensors.safe_open(path, "np"):
                self._identity = _identity(file)
                length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                header = bytearray(length)
                self._fill(file, memoryview(header), _LENGTH_BYTES)
                file.seek(max(0, self._identity[0] - _SAMPLE_BYTES))
                self.digest = hashlib.sha256(header + file.readall()).hexdigest()[:16]
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"cannot read {path}: {error}. If it is damaged or cut short, copy or download it again."
            ) from error
        self.tensors: dict[str, Deferred] = {}
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(f"{name} in {path} is quantized, as {entry['dtype']}. Dequantize it.")
            shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
            start = _LENGTH_BYTES + length + entry["data_offsets"][0]
            self.tensors[name] = Deferred(shape, dtype, partial(self._read, start, shape, dtype), memo)

    def _read(self, start: int, shape: Offsets, dtype: torch.dtype, out: torch.Tensor, at: Offsets) -> None:
        strides = [math.prod(shape[dim + 1 :]) * dtype.itemsize for dim in range(len(shape))]
        try:
            with FileIO(self.path) as file:
                if _identity(file) != self._identity:
                    raise OSError("it changed while it was being loaded")
                for box in chunks(out.shape, dtype):
                    staged = staging(box, dtype)
                    first = start + sum(map(int.__mul__, shifted(at, box.offsets), strides))
                    # From the last dimension that is not whole, the box is one run of the file.
                    outer = max((d for d, size in enumerate(shape) if box.sizes[d] != size), default=0)
                    steps = [range(0, box.sizes[d] * strides[d], strides[d]) for d in range(outer)]
                    memory, run = _bytes_of(staged), math.prod(box.sizes[outer:]) * dtype.itemsize
                    for index, step in enumerate(itertools.product(*steps)):
                        self._fill(file, memory[index * run : (index + 1) * run], first + sum(step))
                    out[box.slices].copy_(staged)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error}") from error

    @staticmethod
    def _fill(file: FileIO, memory: memoryview, position: int) -> None:
        file.seek(position)
        while memory:
            if not (count := file.readinto(memory)):
                raise OSError("it ends too soon")
            memory = memory[count:]


def header_bytes(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write_file(path: Path, tensors: Mapping[str, Deferred]) -> None:
    # Wide elements first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    stop = 0
    for name in names:
        shape, dtype = list(tensors[name].shape), tensors[name].dtype
        start, stop = stop, stop + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, stop]}
    with new_file(path) as append:
        append(header_bytes(header))
        for name in names:
            tensor = tensors[name]
            for box in chunks(tensor.shape, tensor.dtype):
                staged = staging(box, tensor.dtype)
                tensor.read(staged, box.offsets)
                append(_bytes_of(staged))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _identity(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
