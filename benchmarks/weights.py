"""Seeded weights that are the same for every contender, drawn on the device that uses them."""

import re
import zlib

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.models import Config

#: Standard deviations at which repeated weights are clipped.
CLIP = 3.0


def empty_model(config: Config) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


def draw_weights(model: PreTrainedModel, device: torch.device, *, repeat: bool) -> dict[str, Tensor]:
    """fp32 values for each parameter: normal matrices, norms that scale by one, and biases of zero.

    With `repeat`, all layers share one set of tensors, so that a model of any depth fits on one device. They
    are then clipped, so that one rank's shard shows the largest magnitude, from which fp8's scale follows.
    """
    drawn: dict[str, Tensor] = {}
    weights, std = {}, model.config.initializer_range
    for name, parameter in model.named_parameters():
        key = re.sub(r"\.\d+\.", ".0.", name) if repeat else name
        if key not in drawn:
            is_zero = name.endswith("bias") or model.config.model_type == "gemma2"  # whose norms add one
            drawn[key] = torch.full(parameter.shape, float(not is_zero), device=device)
            if parameter.dim() > 1:
                generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
                drawn[key].normal_(std=std, generator=generator)
                if repeat:
                    drawn[key].clamp_(-CLIP * std, CLIP * std)
        weights[name] = drawn[key]
    return weights


def install(model: PreTrainedModel, weights: dict[str, Tensor]) -> PreTrainedModel:
    """Makes `weights` the parameters of a model built on meta, without copying them."""
    device = next(iter(weights.values())).device
    for module in model.modules():
        # Such as the rotary frequencies, which are outside the state dict.
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device=device))
            model._init_weights(module)
    model.load_state_dict(weights, strict=False, assign=True)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    return model
