"""Exports a model that is not in memory, from its configs and a source of whole tensors."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from parcomp.errors import CheckpointError
from parcomp.pretrained import adapter_files, writer
from parcomp.pretrained.deferred import Deferred, Memo, from_whole
from parcomp.pretrained.folders import CONFIG, GENERATION_CONFIG, NAMED_WEIGHTS
from parcomp.pretrained.isolation import isolated
from parcomp.pretrained.matching import match
from parcomp.pretrained.publish import drafting
from parcomp.trace import adapters as peft_layers
from parcomp.trace.huggingface import pretrained_parts


def describe(model: nn.Module) -> dict[str, Any]:
    """The keyword arguments that `export` needs for this model, compiled or not, as JSON values.

    Checkpoints store them, so their names and meanings are part of that format.
    """
    bare: Any = peft_layers.bare(model).model if pretrained_parts(model) else None
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    found: dict[str, Any] = {"config": None, "buffers": buffers}
    if bare is None or bare not in pretrained_parts(bare):
        return found
    writer.state_own_config(bare)
    found["config"] = json.loads(bare.config.to_json_string(use_diff=False))
    if bare.can_generate():
        found["generation_config"] = json.loads(bare.generation_config.to_json_string())
    if adapter_files.holds_adapters(model):
        settings = {name: config.to_dict() for name, config in peft_layers.configs(model).items()}
        found["adapters"] = json.loads(json.dumps(settings, default=sorted))
        found["unfrozen"] = adapter_files.unfrozen(model)
    return found


def export(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    *,
    config: Mapping[str, Any] | None,
    generation_config: Mapping[str, Any] | None = None,
    adapters: Mapping[str, Mapping[str, Any]] | None = None,
    unfrozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = writer.DEFAULT_SHARD_SIZE,
) -> None:
    """Writes what `save_pretrained` would, and holds one whole tensor at a time.

    `tensors` is the state dict as tensors on meta, and `read` gives the values of one. A tied tensor needs
    only one of its names. A model that is not one of transformers' own keeps its names and layout: no code
    is run that `config` points to.
    """
    options, memo = writer.Options(writer.parse_dtype(dtype), writer.parse_size(max_shard_size)), Memo()
    stored = {name: from_whole(like, partial(read, name), memo) for name, like in tensors.items()}
    model = _built(config, generation_config, adapters, stored) if config else None
    if model is None:
        _export_as_it_is(folder, stored, set(buffers), config, generation_config, options)
        return
    found = match(model, stored, {})
    found.require("the checkpoint")
    state = model.state_dict(keep_vars=True)
    for name in unfrozen:
        state[name].requires_grad_()
    values = {id(state[key]): value for names in found.found.values() for key, value in names.items()}
    writer.write_model(folder, model, {key: values[id(tensor)] for key, tensor in state.items()}, options)


def _built(config: Any, generation_config: Any, adapters: Any, stored: Mapping[str, Deferred]) -> Any:
    import transformers

    kind: Any = getattr(transformers, (config.get("architectures") or ["?"])[0], None)
    if (
        not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))
        or "auto_map" in config
    ):
        if adapters:
            raise CheckpointError(
                "the adapter's base model is not one of transformers' own classes. Load the checkpoint into "
                "the model, and call its save_pretrained."
            )
        return None
    build: Any = kind
    try:
        with isolated(), torch.device("meta"):
            settings = build.config_class.from_dict(dict(config))
            model = build._from_config(settings, attn_implementation="eager")
            if generation_config:
                model.generation_config = transformers.GenerationConfig.from_dict(dict(generation_config))
            return _with_adapters(model, adapters, stored) if adapters else model
    except Exception as error:
        raise CheckpointError(
            f"cannot build {kind.__name__} from the saved config: {type(error).__name__}: {error}\n"
            "Load the checkpoint into the model, and call its save_pretrained."
        ) from error


def _with_adapters(model: Any, adapters: Any, stored: Mapping[str, Deferred]) -> Any:
    import peft

    base = model
    for name, settings in adapters.items():
        config = peft.PeftConfig.from_peft_type(**settings)
        origin, config.base_model_name_or_path = config.base_model_name_or_path, None
        if model is base and all(key.startswith(("base_model.", "prompt_encoder.")) for key in stored):
            model = peft.get_peft_model(model, config, adapter_name=name)
        elif model is base:
            model.add_adapter(config, name)
        else:
            model.add_adapter(name, config)
        config.base_model_name_or_path = origin
    return model


def _export_as_it_is(
    folder: str | os.PathLike[str],
    tensors: dict[str, Deferred],
    buffers: set[str],
    config: Mapping[str, Any] | None,
    generation_config: Mapping[str, Any] | None,
    options: writer.Options,
) -> None:
    weights = {name: x for name, x in tensors.items() if name not in buffers and x.is_floating_point()}
    if dtype := options.dtype:
        weights = {name: writer.cast(name, x, dtype) for name, x in weights.items()}
    if config:
        config = {**config, "dtype": str(writer.dtype_to_load(weights.values())).removeprefix("torch.")}
        config.pop(NAMED_WEIGHTS, None)
    with drafting(folder) as draft:
        for name, settings in (CONFIG, config), (GENERATION_CONFIG, generation_config):
            if settings:
                (draft / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        count = sum(x.numel() for x in weights.values())
        writer.write_shards(draft, tensors | weights, options.shard_bytes, count)
