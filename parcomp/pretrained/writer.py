"""Writes a model as transformers or PEFT would, in one process that holds a chunk of it at a time."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parcomp.errors import CheckpointError
from parcomp.plan.budgets import is_size_text, size_in_bytes
from parcomp.pretrained import adapter_files, conversions
from parcomp.pretrained.deferred import Deferred, Offsets
from parcomp.pretrained.folders import INDEX
from parcomp.pretrained.publish import drafting
from parcomp.pretrained.tensor_files import write_file
from parcomp.trace import adapters
from parcomp.trace.huggingface import pretrained_parts

DEFAULT_SHARD_SIZE = "5GB"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None
    shard_bytes: int
    original_format: bool = True
    adapters: Sequence[str] | None = None
    embeddings: bool | str = "auto"


def parse_dtype(dtype: object) -> torch.dtype | None:
    parsed = _DTYPES.get(str(dtype).removeprefix("torch."))
    if parsed is None and dtype is not None:
        raise CheckpointError(f"cannot save in dtype={dtype!r}. Choose float32, bfloat16 or float16.")
    return parsed


def parse_size(size: object) -> int:
    text = "".join(str(size).split())
    if not is_size_text(text := text + "B" * text[-1:].isdigit()):
        raise CheckpointError(f"max_shard_size={size!r} is no size. Pass bytes, or text such as '5GB'.")
    return size_in_bytes(text)


def write_model(
    folder: str | os.PathLike[str], model: Any, tensors: Mapping[str, Deferred], options: Options
) -> None:
    """`model` is a weightless copy, which this may change. `tensors` is the state dict, ties included."""
    tensors = _in_dtype(model, tensors, options.dtype)
    with drafting(folder) as draft:
        if adapter_files.holds_adapters(model):
            selected = options.adapters or list(adapters.configs(model))
            adapter_files.write_adapters(draft, model, tensors, selected, options.embeddings)
            return
        if model in pretrained_parts(model):
            _write_configs(draft, model, tensors)
            tensors = _without_copies(model, tensors)
            if options.original_format:
                tensors = conversions.to_checkpoint(model, tensors)
        write_shards(draft, tensors, options.shard_bytes, sum(p.numel() for p in model.parameters()))


def write_shards(draft: Path, tensors: Mapping[str, Deferred], shard_bytes: int, parameters: int) -> None:
    shards: list[dict[str, Deferred]] = [{}]
    room = shard_bytes
    for name, tensor in tensors.items():
        if tensor.nbytes > room and shards[-1]:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        write_file(draft / file, shard)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        sizes = {"total_parameters": parameters, "total_size": sum(x.nbytes for x in tensors.values())}
        index = {"metadata": sizes, "weight_map": places}
        (draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def state_own_config(model: Any) -> None:
    """Makes a weightless copy's config say what the model is, which the config it was built from need not."""
    model.config.architectures = [type(model).__name__]
    state, head = model.state_dict(keep_vars=True), getattr(model.get_output_embeddings(), "weight", None)
    ties = [(state.get(copy), state.get(source)) for copy, source in _declared_ties(model).items()]
    if head is not None and any(copy is head and source is not head for copy, source in ties):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def cast(name: str, tensor: Deferred, dtype: torch.dtype) -> Deferred:
    def read(out: torch.Tensor, at: Offsets) -> None:
        tensor.read(out, at)
        if dtype == torch.float16 and out.isinf().any():
            raise CheckpointError(f"{name} has values beyond the range of float16. Save it in bfloat16.")

    return Deferred(tensor.shape, dtype, read, tensor.memo)


def dtype_to_load(weights: Iterable[torch.Tensor]) -> torch.dtype:
    """For the config. from_pretrained casts every weight to it, so the frozen ones must not decide."""
    dtypes = {weight.dtype for weight in weights}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _in_dtype(
    model: nn.Module, tensors: Mapping[str, Deferred], dtype: torch.dtype | None
) -> Mapping[str, Deferred]:
    """Buffers keep their dtype, and so do the weights that transformers keeps in fp32 under every dtype."""
    if dtype is None:
        return tensors
    exact = [x for part in pretrained_parts(model) for x in part._keep_in_fp32_modules_strict or ()]
    names = (name for name, _ in model.named_parameters(remove_duplicate=False) if name in tensors)
    names = (name for name in names if not any(re.search(x.replace("*", ".*"), name) for x in exact))
    made = {id(tensors[name]): cast(name, tensors[name], dtype) for name in names}
    return {name: made.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _write_configs(draft: Path, model: Any, tensors: Mapping[str, Deferred]) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    state_own_config(model)
    exact = model._keep_in_fp32_modules_strict or ()
    names = [name for name, _ in model.named_parameters() if not any(x in name for x in exact)]
    dtype = dtype_to_load(tensors[name] for name in names)
    for part in pretrained_parts(model):
        part.config.dtype = dtype
    if model._auto_class is not None:
        custom_object_save(model, draft, config=model.config)
    try:
        model.config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
    except ValueError as error:
        raise CheckpointError(f"transformers refuses to save the model's config: {error}") from error


def _without_copies(model: Any, tensors: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """Drops what from_pretrained ties again. A tie that the config does not state is written twice."""
    ties = _declared_ties(model).items()
    dropped = {copy for copy, source in ties if copy != source and tensors.get(copy) is tensors.get(source)}
    dropped |= set(model._keys_to_ignore_on_save or ())
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def _declared_ties(model: Any) -> dict[str, str]:
    return model.get_expanded_tied_weights_keys(all_submodels=True)
