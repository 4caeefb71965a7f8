"""Builds a causal language model from its config, and runs none of the model's own code unasked."""

from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM


def causal_lm(name: str, trust_remote_code: bool, **options: Any) -> nn.Module:
    """Without an answer for `trust_remote_code`, transformers would ask on every rank, and wait."""
    # A config can also name a repository as its attention or its experts, whose code would be run.
    config = AutoConfig.from_pretrained(
        name, trust_remote_code=trust_remote_code, attn_implementation=None, experts_implementation=None
    )
    return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **options)
