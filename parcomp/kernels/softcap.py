"""The tanh of a soft cap, for the kernels of attention and of the loss."""

from __future__ import annotations

from parcomp.kernels.backend import jit, tl


@jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    # Near zero that subtraction cancels, and the cap would multiply its error, so a series takes over.
    square = x * x
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, near, tl.where(x < 0, -far, far))
