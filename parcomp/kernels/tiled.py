"""Runs a large bf16 GEMM on Hopper with cuBLAS's kernel of 128 by 256 tiles.

cuBLAS often prefers tiles of 192 by 192 or 320 by 128, which are a few percent slower under sustained load.
The choice here follows from sizes, the device and the library alone, so ranks and recomputation repeat it.
"""

import functools

import torch
from torch import Tensor

from parcomp.kernels import cublas
from parcomp.kernels.backend import hopper_processors
from parcomp.kernels.rows import ceil_div

# cuBLASLt's numbers for that tile either way round, and for the clusters of two blocks that share its loads.
TILES, PAIRS = (23, 24), (3, 5)
SHORT, LONG = 128, 256
# Where the tiles are ragged, make few waves or leave the last one empty, another size fills the GPU better.
FEWEST_WAVES, LEAST_FILL = 4, 0.93
# Multiply-adds that take 0.2 ms, which hides a launch that is slower than torch's.
LEAST_WORK = 2**36

Form = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


def fills(rows: int, columns: int, processors: int) -> bool:
    """Whether the result is whole tiles either way round, and they leave few places in their waves empty."""
    tiles = rows * columns // (SHORT * LONG)
    waves = ceil_div(tiles, processors)
    is_whole = rows % LONG == 0 and columns % LONG == 0
    return is_whole and waves >= FEWEST_WAVES and tiles >= LEAST_FILL * waves * processors


def choose(kernels: list[cublas.Kernel]) -> cublas.Kernel | None:
    """Never a kernel of an older family than cuBLAS's choice, nor where that choice splits the sum."""
    if not kernels or kernels[0].splits > 1:
        return None
    alike = (k for k in kernels if k.family == kernels[0].family and k.splits <= 1)
    return next((k for k in alike if k.tile in TILES and k.cluster in PAIRS), None)


def _form(matrix: Tensor) -> Form:
    return matrix.dtype, matrix.shape, matrix.stride()


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device, out: Form, left: Form, right: Form
) -> tuple[cublas.Gemm, cublas.Kernel] | None:
    """cuBLAS gets bare addresses, so whatever torch would refuse is left to torch."""
    (rows, depth), columns, processors = left[1], right[1][1], hopper_processors(device)
    if not processors or not fills(rows, columns, processors) or cublas.library() is None:
        return None
    if out[1] != (rows, columns) or right[1][0] != depth or not left[0] == right[0] == torch.bfloat16:
        return None
    layouts = [layout for form in (out, left, right) if (layout := cublas.layout_of(*form))]
    if len(layouts) < 3 or layouts[0].transposed:
        return None
    gemm = cublas.Gemm(*layouts)
    kernel = choose(gemm.kernels())
    return None if kernel is None else (gemm, kernel)


def try_tiled(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> bool:
    """Writes `left @ right + addend` to `out` if those tiles suit, and says whether it did."""
    if not out.is_cuda or out.numel() * left.shape[1] < LEAST_WORK:
        return False
    form, device = _form(out), torch.cuda.current_device()
    matrices = (out, left, right) if addend is None else (out, left, right, addend)
    if any(x.get_device() != device or x.data_ptr() % cublas.ALIGNMENT for x in matrices):
        return False
    plan = _plan(out.device, form, _form(left), _form(right))
    if plan is None or (addend is not None and _form(addend) != form):
        return False
    gemm, kernel = plan
    gemm.run(kernel, out, left, right, addend)
    return True
