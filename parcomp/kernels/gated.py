"""Gated activations, `activation(gate) * up`, on one packed tensor or on two."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.kernels.rows import rounded


def _activate(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(gate)
    return F.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])


def gated(gate_up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, where the gate is the first half of the last dimension."""
    gate, up = gate_up.chunk(2, -1)
    return gated_pair(gate, up, activation)


def gated_backward(grad: Tensor, gate_up: Tensor, activation: str) -> Tensor:
    """The gradient of `gated`, packed as its input is."""
    gate, up = gate_up.chunk(2, -1)
    return torch.cat(gated_pair_backward(grad, gate, up, activation), -1)


def gated_pair(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`."""
    return rounded(_activate(gate.float(), activation) * up, gate.dtype)


def gated_pair_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `gated_pair` for the gate and for `up`."""
    if activation == "silu":
        dgate = torch.ops.aten.silu_backward(grad.float() * up, gate.float())
    else:
        approximate = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
        dgate = torch.ops.aten.gelu_backward(grad.float() * up, gate.float(), approximate=approximate)
    return rounded(dgate, gate.dtype), rounded(_activate(gate.float(), activation) * grad, up.dtype)
