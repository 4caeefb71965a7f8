"""What each kind of transformers model is for, and a seeded batch of inputs and labels that fits it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.trace.huggingface import pretrained_parts

Batch = dict[str, torch.Tensor]

IGNORED = -100


@dataclass(frozen=True)
class _Draw:
    """The sizes of one batch, and its source of numbers."""

    config: Any
    rows: int
    length: int
    generator: torch.Generator

    def below(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, (self.rows, *shape), generator=self.generator)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.rows, *shape, generator=self.generator)

    def tokens(self, length: int, **part: bool) -> torch.Tensor:
        """Ordinary tokens only: a special one can stand for an image, or for padding."""
        text = self.config.get_text_config(**part)
        marks = [x for c in (self.config, text) for key, x in vars(c).items() if "_token_i" in key]
        special = {token for mark in marks for token in (mark if isinstance(mark, list) else [mark])}
        ordinary = torch.tensor([token for token in range(text.vocab_size) if token not in special])
        ids = ordinary[self.below(len(ordinary), length)]
        ids[0, length // 2] = ordinary[-1]  # the row of the vocabulary that an uneven split puts at risk
        return ids


def _text(draw: _Draw) -> torch.Tensor:
    ids, end = draw.tokens(draw.length), getattr(draw.config, "eos_token_id", None)
    if draw.config.is_encoder_decoder and isinstance(end, int):
        ids[:, 0] = end  # Their classifiers read each row at this token, and no padding hides it here.
    return ids


def _images(draw: _Draw) -> torch.Tensor:
    size: Any = getattr(draw.config, "image_size", None) or 64
    height, width = (size, size) if isinstance(size, int) else size
    return draw.normal(getattr(draw.config, "num_channels", 3), height, width)


def _spectrograms(draw: _Draw) -> torch.Tensor:
    return draw.normal(draw.config.num_mel_bins, 2 * draw.config.max_source_positions)


_INPUTS = {"input_ids": _text, "pixel_values": _images, "input_features": _spectrograms}


def _next_tokens(draw: _Draw, inputs: torch.Tensor) -> Batch:
    return {"labels": inputs.clone()}


def _masked_tokens(draw: _Draw, inputs: torch.Tensor) -> Batch:
    ignored = (draw.below(2, draw.length) == 0) & (torch.arange(draw.length) != draw.length // 2)
    return {"labels": _text(draw).masked_fill(ignored, IGNORED)}


def _target_text(draw: _Draw, inputs: torch.Tensor) -> Batch:
    # Of another length than the source, so that the two cannot be confused.
    return {"labels": draw.tokens(draw.length - 4 if draw.length > 8 else draw.length, decoder=True)}


def _classes(draw: _Draw, inputs: torch.Tensor) -> Batch:
    count, problem = draw.config.num_labels, getattr(draw.config, "problem_type", None)
    if problem == "multi_label_classification":
        return {"labels": draw.below(2, count).float()}
    return {"labels": draw.normal(count) if count == 1 or problem == "regression" else draw.below(count)}


def _token_classes(draw: _Draw, inputs: torch.Tensor) -> Batch:
    return {"labels": draw.below(draw.config.num_labels, draw.length)}


def _spans(draw: _Draw, inputs: torch.Tensor) -> Batch:
    return {"start_positions": draw.below(draw.length), "end_positions": draw.below(draw.length)}


def _no_labels(draw: _Draw, inputs: torch.Tensor) -> Batch:
    return (
        {"decoder_input_ids": _target_text(draw, inputs)["labels"]} if draw.config.is_encoder_decoder else {}
    )


# Keyed by transformers' own lists of classes. A config that names no class gets the first that it has.
_LABELS: dict[str, Callable[[_Draw, torch.Tensor], Batch]] = {
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM": _target_text,
    "MODEL_FOR_SPEECH_SEQ_2_SEQ": _target_text,
    "MODEL_FOR_MASKED_LM": _masked_tokens,
    "MODEL_FOR_CAUSAL_LM": _next_tokens,
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT": _next_tokens,
    "MODEL_FOR_IMAGE_CLASSIFICATION": _classes,
    "MODEL": _no_labels,
    "MODEL_FOR_SEQUENCE_CLASSIFICATION": _classes,
    "MODEL_FOR_TOKEN_CLASSIFICATION": _token_classes,
    "MODEL_FOR_QUESTION_ANSWERING": _spans,
}


def usual_architecture(model_type: str) -> str | None:
    return next((names[0] for task in _LABELS if (names := _classes_for(task).get(model_type))), None)


def make_batch(model: nn.Module, rows: int, length: int, seed: int) -> Batch:
    """Also for a wrapper of a transformers model, such as PEFT's, that passes its arguments on."""
    inner = next(iter(pretrained_parts(model)), None)
    advice = "Use a factory that returns (model, example)."
    if inner is None or inner.main_input_name not in _INPUTS:
        raise ParcompError(f"cannot make inputs for {type(model).__name__}. {advice}")
    lineage = {kind.__name__ for kind in type(inner).__mro__}
    tasks = (task for task in _LABELS if any(lineage & {*names} for names in _classes_for(task).values()))
    draw = _Draw(inner.config, rows, length, torch.Generator().manual_seed(seed))
    try:
        inputs = _INPUTS[inner.main_input_name](draw)
        labels = _LABELS[next(tasks, "MODEL")](draw, inputs)
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ParcompError(f"cannot make inputs for {type(model).__name__}: {error}. {advice}") from error
    return {inner.main_input_name: inputs, **labels}


def padded(batch: Batch) -> Batch:
    """Each row ends at another length, and is labelled as collators do: ignored where it is masked."""
    rows, length = batch["input_ids"].shape
    lengths = (length - 1 - 3 * torch.arange(rows)).clamp(min=min(length, length // 2 + 1))
    mask = torch.arange(length) < lengths[:, None]
    batch = batch | {"attention_mask": mask.long()}
    if "labels" in batch and batch["labels"].shape == mask.shape and not batch["labels"].is_floating_point():
        batch["labels"] = batch["labels"].masked_fill(~mask, IGNORED)
    return batch


def takes_num_items(model: nn.Module, batch: Batch) -> bool:
    """Whether the documented training loop, which passes `num_items_in_batch`, applies to this model."""
    parameters = inspect.signature(model.forward).parameters.values()
    predicts_itself = "labels" in batch and torch.equal(batch["labels"], batch["input_ids"])
    return predicts_itself and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _classes_for(task: str) -> dict[str, tuple[str, ...]]:
    from transformers.models.auto import modeling_auto

    listed = getattr(modeling_auto, f"{task}_MAPPING_NAMES")
    return {kind: (names,) if isinstance(names, str) else tuple(names) for kind, names in listed.items()}
