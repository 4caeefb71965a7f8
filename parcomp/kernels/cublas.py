"""A binding of cuBLASLt, for what torch does not offer: listing a GEMM's kernels and running one of them.

cuBLAS is column-major, so it is given `out.T = right.T @ left.T`. The numbers are those of `cublasLt.h`.
"""

import ctypes
import functools
import os
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.errors import ParcompError

# Of every address and stride, in bytes.
ALIGNMENT = 16
WORKSPACE = 2**25
CANDIDATES = 8

_TYPES = {torch.float32: 0, torch.bfloat16: 14}
_ZERO, _ONE = byref(c_float(0)), byref(c_float(1))
_COMPUTE_32F = 68
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
_FAMILY, _TILE, _SPLITS, _CLUSTER = 0, 1, 2, 8


class Layout(NamedTuple):
    """A matrix as memory holds it: `lines` of `length` elements, which are its columns if `transposed`."""

    dtype: torch.dtype
    lines: int
    length: int
    stride: int
    transposed: bool


def layout_of(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    """`None` for a matrix that cuBLAS cannot read where it lies, or only slowly."""
    transposed = strides[1] != 1
    order = -1 if transposed else 1
    (lines, length), (stride, step) = shape[::order], strides[::order]
    if dtype not in _TYPES or step != 1 or not 0 < length <= stride < 2**31:
        return None
    is_aligned = all(size * dtype.itemsize % ALIGNMENT == 0 for size in (length, stride))
    return Layout(dtype, lines, length, stride, transposed) if is_aligned else None


class _Result(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Kernel(NamedTuple):
    family: int
    tile: int
    cluster: int
    splits: int
    result: _Result


@functools.cache
def library() -> Any:
    """The copy of cuBLASLt that torch has loaded, or `None` in a build that has no such file."""
    try:
        return ctypes.CDLL(f"libcublasLt.so.{(torch.version.cuda or '').partition('.')[0]}", os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no RTLD_NOLOAD.
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise ParcompError(f"cublasLt{name} failed with cuBLAS status {status}.")


def _handle() -> c_void_p:
    # A cuBLAS handle is also one of cuBLASLt's. Asking torch for it gives a new thread its CUDA context.
    return c_void_p(torch.cuda.current_blas_handle())


def _attribute(result: _Result, attribute: int, value: c_int | c_uint16) -> int:
    size = c_size_t(ctypes.sizeof(value))
    _call("MatmulAlgoConfigGetAttribute", result.algorithm, attribute, byref(value), size, byref(c_size_t()))
    return value.value


class Gemm:
    """`out = left @ right + addend` on the current device, summed in fp32. `out` is not transposed."""

    def __init__(self, out: Layout, left: Layout, right: Layout) -> None:
        self.operation = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        self._set("MatmulDesc", self.operation, _TRANSPOSE_A, c_int(right.transposed))
        self._set("MatmulDesc", self.operation, _TRANSPOSE_B, c_int(left.transposed))
        self.out, self.left, self.right = (
            self._create(
                "MatrixLayout", _TYPES[m.dtype], c_uint64(m.length), c_uint64(m.lines), c_int64(m.stride)
            )
            for m in (out, left, right)
        )

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        _call(f"{kind}Create", byref(made), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", made)
        return made

    @staticmethod
    def _set(kind: str, target: c_void_p, attribute: int, value: c_int | c_uint64) -> None:
        _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def kernels(self) -> list[Kernel]:
        """cuBLAS's candidates, its own choice first. It ranks them from sizes, and times nothing."""
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(WORKSPACE))
        for attribute in _MIN_ALIGNMENTS:
            self._set("MatmulPreference", preference, attribute, c_int(ALIGNMENT))
        results, count = (_Result * CANDIDATES)(), c_int()
        problem = self.operation, self.right, self.left, self.out, self.out, preference
        if library().cublasLtMatmulAlgoGetHeuristic(_handle(), *problem, CANDIDATES, results, byref(count)):
            return []
        fields = (_FAMILY, c_int()), (_TILE, c_int()), (_CLUSTER, c_uint16()), (_SPLITS, c_int())
        found = [result for result in results[: count.value] if result.state == 0]
        return [Kernel._make([*(_attribute(result, *field) for field in fields), result]) for result in found]

    def run(self, kernel: Kernel, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        """`addend` has the layout of `out`, and may be `out`."""
        size = kernel.result.workspace
        workspace = out.new_empty(size, dtype=torch.uint8) if size else None
        a, b, d = c_void_p(right.data_ptr()), c_void_p(left.data_ptr()), c_void_p(out.data_ptr())
        beta, c = (_ZERO, d) if addend is None else (_ONE, c_void_p(addend.data_ptr()))
        operands = _ONE, a, self.right, b, self.left, beta, c, self.out, d, self.out
        scratch = c_void_p(None if workspace is None else workspace.data_ptr()), c_size_t(size)
        stream = c_void_p(torch.cuda.current_stream(out.get_device()).cuda_stream)
        _call("Matmul", _handle(), self.operation, *operands, kernel.result.algorithm, *scratch, stream)
