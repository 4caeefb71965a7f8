"""Values for the call that was priced, and the gradients that its backward starts from."""

from typing import Any

import torch
from torch import Tensor, nn

from parcomp.errors import ParcompError
from parcomp.trace import huggingface
from parcomp.trace.signature import Call, flatten_output


def filled(call: Call, example: Call, model: nn.Module, tp: int, device: torch.device) -> list[Tensor]:
    """The example's tensors, repeated to the call's shapes. Token ids and blank floats are drawn anew."""
    generator, vocabulary = torch.Generator().manual_seed(0), _vocabulary(model)
    made: dict[int, Tensor] = {}  # Labels that are the example's ids stay so.
    for name, shaped, given in zip(call.tensor_names, call.tensors, example.tensors, strict=True):
        if id(given) in made:
            continue
        if vocabulary and name.endswith("input_ids"):
            # No other rank adds its part of a split embedding, so any other token would be a row of zeros.
            value = torch.randint(max(vocabulary // tp, 1), shaped.shape, generator=generator)
        elif given.is_meta or not given.any():
            value = torch.randn(shaped.shape, generator=generator) * given.is_floating_point()
        else:
            times = [-(-new // old) for new, old in zip(shaped.shape, given.shape, strict=True)]
            value = given.detach().tile(times)[tuple(map(slice, shaped.shape))]
        made[id(given)] = value.contiguous().to(device, given.dtype).requires_grad_(given.requires_grad)
    return [made[id(given)] for given in example.tensors]


def roots(output: Any) -> list[Tensor]:
    """The losses, which are the scalar outputs, or else every output that takes a gradient."""
    live = [x for _, x in flatten_output(output)[0] if type(x) is Tensor and x.requires_grad]
    if not live:
        raise ParcompError("no output of the model takes a gradient, so it has no training step to rehearse.")
    return [x for x in live if x.ndim == 0] or live


def upstream(root: Tensor) -> Tensor:
    """As of a mean over the root's elements."""
    return (
        torch.empty_like(root).normal_(std=1 / max(root.numel(), 1)) if root.ndim else torch.ones_like(root)
    )


def _vocabulary(model: nn.Module) -> int | None:
    parts = huggingface.pretrained_parts(model)
    return getattr(parts[0].config.get_text_config(), "vocab_size", None) if parts else None
