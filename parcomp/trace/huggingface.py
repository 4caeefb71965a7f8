"""What parcomp knows of transformers models: an example call, their options, and their initialiser.

transformers is never imported from here first: a model can be one of its models only if it is loaded.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parcomp.errors import TraceError

# Attributes that transformers keeps for itself. They never change what a model computes.
BOOKKEEPING = frozenset(
    (
        *("_is_hf_initialized", "_output_capturing_hooks_installed", "warnings_issued", "generation_config"),
        *("_tp_plan", "_pp_plan", "_ep_plan", "_fsdp_plan", "all_tied_weights_keys", "_no_split_modules"),
    )
)


def is_config(value: Any) -> bool:
    library = sys.modules.get("transformers.configuration_utils")
    return library is not None and isinstance(value, library.PreTrainedConfig)


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The transformers models in a model, outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    return [m for m in model.modules() if isinstance(m, library.PreTrainedModel)] if library else []


def example(model: Any, batch: int, length: int) -> dict[str, Any] | None:
    """A training call of a model that reads text, also through a wrapper that passes attributes on."""
    if not pretrained_parts(model) or getattr(model, "main_input_name", None) != "input_ids":
        return None
    ids = torch.zeros(batch, length, dtype=torch.long)
    if model.can_generate():
        return {"input_ids": ids, "labels": ids}
    return None if model.config.is_encoder_decoder else {"input_ids": ids}


def prepare(copy: nn.Module, kwargs: Mapping[str, Any]) -> None:
    """Turns off, on the copy that is traced, what the plan decides or a graph cannot hold."""
    parts = pretrained_parts(copy)
    if not parts:
        return
    if kwargs.get("use_cache"):
        raise TraceError(
            "cannot trace use_cache=True: a compiled model keeps no KV cache. Pass use_cache=False."
        )
    for module in copy.modules():
        if getattr(module, "gradient_checkpointing", False) is True:
            module.gradient_checkpointing = False  # type: ignore[assignment]
    for part in parts:
        part.config.use_cache = False


@contextmanager
def forgetting_guesses(copy: nn.Module) -> Iterator[None]:
    """A classifier writes into its config the loss that its labels suggest. Each trace guesses anew."""
    unset = [part.config for part in pretrained_parts(copy) if not getattr(part.config, "problem_type", True)]
    yield
    for config in unset:
        config.problem_type = None


def is_own_hook(hook: object) -> bool:
    """Whether transformers put this hook on a module, to collect outputs that the model then returns."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def has_adapters(model: nn.Module) -> bool:
    return any(vars(module).get("peft_config") for module in model.modules())


def initialise(copy: nn.Module, modules: set[nn.Module]) -> set[nn.Module]:
    """Runs the initialiser of each transformers model in `copy` on `modules`. Returns all that it covers."""
    covered: set[nn.Module] = set()
    for part in pretrained_parts(copy):
        if part not in covered:
            for module in part.modules():
                module._is_hf_initialized = module not in modules
                covered.add(module)
            part.initialize_weights()
    return covered
