"""Stops a stream for good on a condition that only the device knows, so that the host need not wait for it.

An assertion would do that too, but after one no CUDA call works, and NCCL's watchdog aborts the process
before it can say why.
"""

from __future__ import annotations

from torch import Tensor

from parcomp.kernels.backend import jit, runs_triton, tl


@jit
def hold_kernel(pair: tl.tensor) -> None:
    while tl.load(pair, volatile=True) + tl.load(pair + 1, volatile=True) != 0:
        pass


def hold_unless_opposite(pair: Tensor) -> None:
    """Nothing after this runs on the current stream, unless two whole numbers add up to zero.

    There is no twin: on a CPU the host can read them.
    """
    if runs_triton(pair):
        hold_kernel[(1,)](pair, num_warps=1)
