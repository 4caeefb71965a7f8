"""From a checkpoint to a folder that transformers or PEFT loads, with no program and no process group."""

import os
from typing import Any

import torch

from parcomp.checkpoint.index import Index
from parcomp.checkpoint.transfer import read_whole
from parcomp.checkpoint.values import Stored, decode
from parcomp.errors import CheckpointError
from parcomp.pretrained import offline


def choose_model(index: Index, key: str | None) -> str:
    models = [name for name, entry in index.entries.items() if entry["kind"] == "module"]
    chosen = key or (models[0] if len(models) == 1 else "model")
    if not models:
        raise CheckpointError(f"{index.path} holds no module. It has {', '.join(map(repr, index.entries))}.")
    if chosen not in models:
        raise CheckpointError(f"{index.path} holds the models {', '.join(models)}. Choose one with --key.")
    return chosen


def export(index: Index, key: str, folder: str | os.PathLike[str], **options: Any) -> None:
    """Buffers are those of data rank 0."""
    with index.reading():
        entry = index.entries[key]
        stored = decode(entry["value"]).copy()
        index.check_files()
    remedy = "Load the checkpoint into the model, and save that."
    if reason := entry.get("not_exportable"):
        raise CheckpointError(f"{key} was saved without its config, because of {reason}. {remedy}")
    if other := next((name for name, value in stored.items() if not isinstance(value, Stored)), None):
        raise CheckpointError(f"{key}.{other} is no tensor, so safetensors cannot hold it. {remedy}")
    tensors = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in stored.items()}
    offline.export(
        folder, tensors, lambda name: read_whole(index, stored[name].name), **entry["pretrained"], **options
    )
