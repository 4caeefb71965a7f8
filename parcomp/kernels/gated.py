"""Gated activations, `activation(gate) * up`, on one packed tensor or on two."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.kernels.backend import jit, runs_triton, tl
from parcomp.kernels.rows import ceil_div, load_fp32, power_of_two, strided_rows, tile_rows

TILE = 1024
WARPS = 4

# Each activation's arguments to PyTorch's function and to its derivative.
ACTIVATIONS: dict[str, tuple[Any, Any, dict[str, str]]] = {
    "silu": (F.silu, torch.ops.aten.silu_backward, {}),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward, {"approximate": "none"}),
    "gelu_tanh": (F.gelu, torch.ops.aten.gelu_backward, {"approximate": "tanh"}),
}


@jit
def opening(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Every activation here is `x * s(x)`. This gives `s` and its derivative."""
    if ACTIVATION == "silu":
        s = tl.sigmoid(x)
        slope = s * (1 - s)
    elif ACTIVATION == "gelu":
        s = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is twice sqrt(2 / pi).
        s = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = s * (1 - s) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return s, slope


@jit
def _tile(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = tile_rows(tl.program_id(0) // blocks, ROWS)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@jit(do_not_specialize=["rows"])
def gated_kernel(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, BLOCK, ROWS)
    g = load_fp32(gate + row * gate_stride + column, inside)
    u = load_fp32(up + row * up_stride + column, inside)
    s, _ = opening(g, ACTIVATION)
    tl.store(y + row * y_stride + column, g * s * u, inside)


@jit(do_not_specialize=["rows"])
def gated_backward_kernel(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    dgate: tl.tensor,
    dgate_stride: tl.tensor,
    dup: tl.tensor,
    dup_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, BLOCK, ROWS)
    g = load_fp32(gate + row * gate_stride + column, inside)
    u = load_fp32(up + row * up_stride + column, inside)
    dy = load_fp32(grad + row * grad_stride + column, inside)
    s, slope = opening(g, ACTIVATION)
    tl.store(dgate + row * dgate_stride + column, dy * u * (s + g * slope), inside)
    tl.store(dup + row * dup_stride + column, dy * g * s, inside)
    if y is not None:
        tl.store(y + row * y_stride + column, g * s * u, inside)


def _launch(kernel: Any, activation: str, gate: Tensor, *others: Tensor | None) -> None:
    if gate.numel() == 0:
        return
    width = gate.shape[-1]
    rows, block = gate.numel() // width, min(power_of_two(width), TILE)
    arguments = [a for x in (gate, *others) for a in ((None, 0) if x is None else strided_rows(x))]
    grid = (ceil_div(rows, TILE // block) * ceil_div(width, block),)
    kernel[grid](*arguments, rows, activation, width, block, TILE // block, num_warps=WARPS)


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ParcompError(f"No kernel has the activation {activation!r}: use {list(ACTIVATIONS)}.")


def _backward_into(
    dgate: Tensor, dup: Tensor, y: Tensor | None, grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> None:
    """Each element is read before any result is written there, so the results may lie on the inputs."""
    check_activation(activation)
    if runs_triton(gate):
        _launch(gated_backward_kernel, activation, gate, up, grad, dgate, dup, y)
    else:
        function, derivative, options = ACTIVATIONS[activation]
        opened = function(gate.float(), **options)
        dgate.copy_(derivative(grad.float() * up, gate.float(), **options))
        by_up = opened * grad
        if y is not None:
            y.copy_(opened * up)
        dup.copy_(by_up)


def gated_pair(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for tensors of one shape."""
    check_activation(activation)
    y = gate.new_empty(gate.shape)
    if runs_triton(gate):
        _launch(gated_kernel, activation, gate, up, y)
    else:
        function, _, options = ACTIVATIONS[activation]
        y.copy_(function(gate.float(), **options) * up)
    return y


def gated_pair_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `gated_pair` for the gate and for `up`."""
    dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _backward_into(dgate, dup, None, grad, gate, up, activation)
    return dgate, dup


def gated(gate_up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, where the gate is the first half of the last dimension."""
    gate, up = gate_up.chunk(2, -1)
    return gated_pair(gate, up, activation)


def _packed_backward(
    y: Tensor | None, grad: Tensor, gate_up: Tensor, activation: str, overwrite: bool
) -> Tensor:
    packed = gate_up if overwrite else gate_up.new_empty(gate_up.shape)
    (dgate, dup), (gate, up) = packed.chunk(2, -1), gate_up.chunk(2, -1)
    _backward_into(dgate, dup, y, grad, gate, up, activation)
    return packed


def gated_backward(grad: Tensor, gate_up: Tensor, activation: str, overwrite: bool = False) -> Tensor:
    """The gradient of `gated`, packed as `gate_up` is. With `overwrite` it replaces a contiguous one."""
    return _packed_backward(None, grad, gate_up, activation, overwrite)


def gated_backward_and_output(
    grad: Tensor, gate_up: Tensor, activation: str, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """`gated_backward` and `gated` in one pass. With `overwrite` the second replaces a contiguous `grad`."""
    y = grad if overwrite else gate_up.new_empty(grad.shape)
    return _packed_backward(y, grad, gate_up, activation, overwrite), y
