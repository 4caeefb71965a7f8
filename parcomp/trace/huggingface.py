"""What parcomp knows of transformers models: an example call, their options, and their initialiser.

transformers is never imported from here first: a model can be one of its models only if it is loaded.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from parcomp.errors import TraceError

# Attributes that transformers keeps for itself. They never change what a model computes.
BOOKKEEPING = frozenset(
    (
        *("_is_hf_initialized", "_output_capturing_hooks_installed", "warnings_issued", "generation_config"),
        *("_tp_plan", "_pp_plan", "_ep_plan", "_fsdp_plan", "all_tied_weights_keys", "_no_split_modules"),
        *("_weight_conversions", "save_pretrained"),
    )
)
_EXPORTING, _COMPILING = "is_torchdynamo_exporting", "is_torchdynamo_compiling"


def is_config(value: Any) -> bool:
    library = sys.modules.get("transformers.configuration_utils")
    return library is not None and isinstance(value, library.PreTrainedConfig)


def register_output(kind: Any) -> None:
    """transformers registers an output class as it is defined, but not while a trace runs."""
    library = sys.modules.get("transformers.utils.generic")
    if library is not None and issubclass(kind, library.ModelOutput):
        with mock.patch.object(torch.compiler, "is_compiling", lambda: False):
            library.ModelOutput.__init_subclass__.__func__(kind)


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


def guessed_example(model: Any, batch: int, length: int) -> dict[str, Any] | None:
    """A likely training call where `example` has none, or none with labels. The model may not accept it."""
    parts = pretrained_parts(model)
    if not parts or "labels" in (example(model, batch, length) or {}):
        return None
    config, ids = parts[0].config, torch.zeros(batch, length, dtype=torch.long)
    main = getattr(model, "main_input_name", None)
    if main == "input_ids":
        inputs = {main: ids}
    elif main == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(vision, "image_size", None) or 224
        sides = (side, side) if isinstance(side, int) else side
        inputs = {main: torch.zeros(batch, getattr(vision, "num_channels", 3), *sides)}
    else:
        return None
    declared = inspect.signature(parts[0].forward).parameters
    if config.is_encoder_decoder and "decoder_input_ids" in declared and not model.can_generate():
        inputs["decoder_input_ids"] = ids
    if "labels" in declared and (labels := _labels(parts[0], ids)) is not None:
        inputs["labels"] = labels
    elif "start_positions" in declared:
        inputs |= dict.fromkeys(("start_positions", "end_positions"), ids[:, 0])
    return None if main == "input_ids" and len(inputs) == 1 else inputs


def _labels(model: Any, ids: torch.Tensor) -> torch.Tensor | None:
    """Their shape follows from the task, which transformers puts at the end of a class's name."""
    tasks = {kind.__name__.rpartition("For")[2] for kind in type(model).__mro__}
    if model.can_generate() or tasks & {"MaskedLM", "TokenClassification"}:
        return ids
    if not tasks & {"SequenceClassification", "ImageClassification"}:
        return None
    count, problem = model.config.num_labels, model.config.problem_type
    is_one_class = problem == "single_label_classification" or (problem is None and count > 1)
    return ids[:, 0] if is_one_class else torch.zeros(len(ids), count).squeeze(1)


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


@contextmanager
def as_in_eager(copy: nn.Module) -> Iterator[None]:
    """Hides the export from models that would spell out an operator for it, such as a triangular solve.

    Not from those that also ask about torch.compile: they would take the trace for that.
    """
    names = {type(module).__module__ for module in copy.modules()}
    files = [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]
    asking = [(file, file[_EXPORTING]) for file in files if _EXPORTING in file and _COMPILING not in file]
    for file, _ in asking:
        file[_EXPORTING] = lambda: False
    try:
        yield
    finally:
        for file, question in asking:
            file[_EXPORTING] = question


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
