"""A GEMM that applies the gated activation to each tile, so that gate and multiplicand never reach memory.

It serves a forward that keeps neither, and a backward that recomputes them. Its GEMM is a few percent slower
than cuBLAS's, and it spares writing both halves and reading them back. It needs Hopper's tensor memory
accelerator for that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from parcomp.kernels.backend import hopper_processors, jit, runs_triton, tl
from parcomp.kernels.gated import ACTIVATIONS, gated, gated_backward_and_output, opening
from parcomp.kernels.linear import linear
from parcomp.kernels.rows import as_matrix, ceil_div

# A tile is SIDE rows by SIDE columns of each half. Tiles go down a band of rows first, so that the programs
# running at one time share their operands in the cache.
SIDE, STEP, BAND = 128, 64, 16
LAUNCH = {"num_warps": 8, "num_stages": 4}
# The most tiles that one program takes. A program needs a whole processor, and a collective holds some. If
# programs lasted as long as the kernel, one that had to wait for a processor would double its time.
TURNS = 4
# With fewer tiles cuBLAS's smaller ones fill the GPU better. The GEMM's cost grows with its depth, and the
# saving does not. Both limits are estimates from one measured shape, Llama-2-7B's on an H100.
FEWEST_WAVES, DEEPEST = 4, 8192


@jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@jit
def _store_gradients(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    results: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    y, dgate, dup = results
    s, slope = opening(gate, ACTIVATION)
    # Both uses of `grad` come before any store, so that its shared memory is free for the stores.
    by_up, by_gate = (grad * gate * s).to(y.dtype), (grad * up * (s + gate * slope)).to(y.dtype)
    output = (gate * s * up).to(y.dtype)
    dup.store([row, column], by_up)
    dgate.store([row, column], by_gate)
    y.store([row, column], output)


@jit(do_not_specialize=["rows", "shift"])
def linear_gated_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    y: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    dgate: tl.tensor_descriptor,
    dup: tl.tensor_descriptor,
    rows: int,
    shift: int,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Descriptors read zeros and write nothing past an edge, and do their own addressing in 64 bits.

    Each set of `PROGRAMS` programs shares the next `shift` tiles.

    Forward has no `grad`. Backward takes a tile in two parts, which is what shared memory has room for.
    """
    across, down = (WIDTH + SIDE - 1) // SIDE, tl.cdiv(rows, SIDE)
    start = tl.program_id(0) // PROGRAMS * shift
    stop = tl.minimum(start + shift, down * across)
    for tile in tl.range(start + tl.program_id(0) % PROGRAMS, stop, PROGRAMS, flatten=True):
        top, place = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        row, column = (top + place % height) * SIDE, place // height * SIDE
        total = tl.zeros((SIDE, 2 * SIDE), tl.float32)
        for step in range((DEPTH + STEP - 1) // STEP):
            left = x.load([row, step * STEP])
            total = tl.dot(left, weight.load([0, column, step * STEP]).reshape(2 * SIDE, STEP).T, total)
        gate, up = _halves(total)
        if grad is None:
            s, _ = opening(gate, ACTIVATION)
            y.store([row, column], (gate * s * up).to(y.dtype))
        else:
            gates, ups, middle = _halves(gate), _halves(up), column + SIDE // 2
            first, second = grad.load([row, column]), grad.load([row, middle])
            _store_gradients(gates[0], ups[0], first, (y, dgate, dup), row, column, ACTIVATION)
            _store_gradients(gates[1], ups[1], second, (y, dgate, dup), row, middle, ACTIVATION)


def _run(x: Tensor, weight: Tensor, activation: str, programs: int, y: Tensor, *backward: Tensor) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor

    width, depth = len(weight) // 2, x.shape[-1]
    block = [SIDE, SIDE // 2 if backward else SIDE]
    descriptors = (
        TensorDescriptor.from_tensor(as_matrix(x), [SIDE, STEP]),
        TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, SIDE, STEP]),
        *(TensorDescriptor.from_tensor(as_matrix(tensor), block) for tensor in (y, *backward)),
        *(() if backward else (None, None, None)),
    )
    rows, shift = x.numel() // depth, TURNS * programs
    sets, rest = divmod(ceil_div(rows, SIDE) * ceil_div(width, SIDE), shift)
    sizes = rows, shift, activation, width, depth, programs, SIDE, STEP, BAND
    linear_gated_kernel[(sets * programs + min(rest, programs),)](*descriptors, *sizes, **LAUNCH)


def launch(x: Tensor, weight: Tensor, activation: str, programs: int) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight) // 2))
    _run(x, weight, activation, programs, y)
    return y


def launch_backward(
    grad: Tensor, x: Tensor, weight: Tensor, activation: str, programs: int, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    y = grad if overwrite else x.new_empty(grad.shape)
    packed = x.new_empty((*x.shape[:-1], len(weight)))
    _run(x, weight, activation, programs, y, grad, *as_matrix(packed).chunk(2, 1))
    return packed, y


def _suits(processors: int, x: Tensor, weight: Tensor, *others: Tensor) -> bool:
    width, depth = len(weight) // 2, x.shape[-1]
    if x.dtype != torch.bfloat16 or not 0 < depth <= DEEPEST or depth % 8 or width % 8:
        return False
    rows = x.numel() // depth
    is_large = rows < 2**30 and ceil_div(rows, SIDE) * ceil_div(width, SIDE) >= FEWEST_WAVES * processors
    return is_large and all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight, *others))


def linear_gated(x: Tensor, weight: Tensor, activation: str) -> Tensor:
    """`gated(linear(x, weight), activation)`, in one kernel where that is faster."""
    processors = hopper_processors(x.device) if runs_triton(x) else 0
    if processors and activation in ACTIVATIONS and _suits(processors, x, weight):
        return launch(x, weight, activation, processors)
    return gated(linear(x, weight), activation)


def linear_gated_backward_and_output(
    grad: Tensor, x: Tensor, weight: Tensor, activation: str, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """`gated_backward_and_output` of a recomputed `linear(x, weight)`, in one kernel where that is faster."""
    processors = hopper_processors(x.device) if runs_triton(x) else 0
    if processors and activation in ACTIVATIONS and _suits(processors, x, weight, grad):
        return launch_backward(grad, x, weight, activation, processors, overwrite)
    return gated_backward_and_output(grad, linear(x, weight), activation, overwrite)
