"""Seeded Llama weights that are the same for every contender, drawn on the device that uses them."""

import re
import zlib
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM


def empty_llama(config: dict[str, Any]) -> LlamaForCausalLM:
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**config))


def draw_weights(model: LlamaForCausalLM, device: torch.device, *, repeat: bool) -> dict[str, Tensor]:
    """fp32 values for each parameter, distributed as transformers initialises them.

    With `repeat`, all layers share one set of tensors, so that a model of any depth fits on one device.
    """
    drawn: dict[str, Tensor] = {}
    weights = {}
    for name, parameter in model.named_parameters():
        key = re.sub(r"\.\d+\.", ".0.", name) if repeat else name
        if key not in drawn:
            drawn[key] = torch.ones(parameter.shape, device=device)
            if parameter.dim() > 1:
                generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
                drawn[key].normal_(std=model.config.initializer_range, generator=generator)
        weights[name] = drawn[key]
    return weights


def install(model: LlamaForCausalLM, weights: dict[str, Tensor]) -> LlamaForCausalLM:
    """Makes `weights` the parameters of a model built on meta, without copying them."""
    model.load_state_dict(weights, strict=False, assign=True)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    # The rotary frequencies are buffers outside the state dict.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(model.lm_head.weight.device)
    return model
