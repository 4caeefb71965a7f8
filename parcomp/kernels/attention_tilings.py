"""The sizes of tile that attention's Triton kernels run with."""

from typing import NamedTuple

from torch import Tensor

from parcomp.kernels.backend import hopper_processors
from parcomp.kernels.rows import power_of_two


class Tiling(NamedTuple):
    owned: int  # at most attention_masks.BLOCK
    step: int
    warps: int
    stages: int
    apart: bool = False  # whether dk and dv have a launch each, since both would not fit in registers
    registers: int | None = None  # a limit for each thread, so that more programs share a processor


Tilings = dict[tuple[int, int], tuple[Tiling, ...]]

# By bytes an element and padded head width: the tilings of the output, dq and dk/dv kernels.
TILINGS: Tilings = {
    (2, 64): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
    (2, 128): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
    (2, 256): (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(32, 32, 8, 1)),
    (4, 64): (Tiling(32, 32, 4, 2),) * 3,
    (4, 128): (Tiling(32, 32, 8, 1),) * 3,
    (4, 256): (Tiling(16, 16, 8, 1),) * 3,
}
# Hopper's products want 64 rows for every four warps, and it has more shared memory.
HOPPER_TILINGS: Tilings = TILINGS | {
    (2, 64): (Tiling(128, 64, 4, 3), Tiling(128, 64, 8, 3, registers=128), Tiling(64, 64, 4, 3)),
    (2, 128): (Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
    (2, 256): (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3, apart=True)),
}


def tilings(q: Tensor) -> tuple[Tiling, ...]:
    table = HOPPER_TILINGS if q.is_cuda and hopper_processors(q.device) else TILINGS
    return table[q.dtype.itemsize, max(tile_width(q.shape[3]), 64)]


def tile_width(dim: int) -> int:
    """A tile's sides are powers of two, and a product needs at least 16."""
    return max(power_of_two(dim), 16)
