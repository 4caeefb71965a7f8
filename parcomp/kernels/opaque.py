"""The derivative of another library's operator whose backward cannot be traced."""

from collections.abc import Sequence
from operator import attrgetter

import torch


def opaque_backward(
    grad: torch.Tensor, inputs: Sequence[torch.Tensor], wanted: Sequence[int], operator: str
) -> list[torch.Tensor]:
    """Runs `torch.ops.<operator>` again under autograd, and returns the gradients of the wanted inputs."""
    leaves = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(inputs)]
    with torch.enable_grad():
        output = attrgetter(operator)(torch.ops)(*leaves)
    return list(torch.autograd.grad(output, [leaves[i] for i in wanted], grad, materialize_grads=True))
