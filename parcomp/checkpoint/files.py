"""Safetensors files that are written a tensor at a time, and read by byte range under a checksum."""

import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from parcomp.atomic import new_file
from parcomp.errors import CheckpointError
from parcomp.pretrained.tensor_files import header_bytes

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.bool: "BOOL",
}


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were saved."""


class Span(NamedTuple):
    """Bytes of a file, and their CRC-32."""

    start: int
    size: int
    crc: int


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in row-major order, on the host. It may share the tensor's memory."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, and cannot be viewed as bytes with it.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], beat: Callable[[], None]
) -> tuple[Span, dict[str, Span]]:
    """Writes and syncs a new file. Returns where its header and each tensor lie."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # Widest first keeps all aligned.
    described, at = {}, 0
    for name in names:
        tensor = tensors[name]
        is_typed = tensor.dtype in _CODES
        described[name] = {
            "dtype": _CODES.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if is_typed else [tensor.nbytes],
            "data_offsets": [at, at := at + tensor.nbytes],
        }

    with new_file(path) as append:

        def put(data: bytes | memoryview) -> Span:
            beat()
            return Span(append(data), len(data), zlib.crc32(data))

        header = put(header_bytes(described))
        spans = {name: put(as_bytes(tensors[name]).numpy().data) for name in names}
    return header, spans


def read_span(file: BinaryIO, span: Span, what: str, into: torch.Tensor | None = None) -> torch.Tensor:
    """The bytes, checked. They are the start of `into` if that is large enough."""
    if not 0 <= span.start <= span.start + span.size <= os.fstat(file.fileno()).st_size:
        raise damaged(file.name, f"it ends before {what} does")
    if into is None or len(into) < span.size:
        into = torch.empty(span.size, dtype=torch.uint8, device="cpu")
    data = into[: span.size]
    file.seek(span.start)
    if file.readinto(data.numpy().data) != span.size or zlib.crc32(data.numpy().data) != span.crc:  # type: ignore[attr-defined]
        raise damaged(file.name, f"the checksum of {what} is wrong")
    return data


def damaged(path: str | Path, reason: str) -> Damaged:
    return Damaged(f"{path} is damaged: {reason}. Copy it again, or use an earlier checkpoint.")
