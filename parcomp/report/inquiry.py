"""From a model and a plan to the study that prices them, with a note of everything that had to be assumed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from parcomp.api import check_arguments
from parcomp.errors import ParcompError
from parcomp.example import Arguments
from parcomp.plan import Plan
from parcomp.planner.search import best
from parcomp.planner.study import Outcome, Study
from parcomp.trace import huggingface
from parcomp.trace.skeleton import Installed, skeleton
from parcomp.variant import title

_LONGEST_ASSUMED = 4096
_POSITION_OFFSET = 2  # Some position tables keep their first rows for padding.


@dataclass(frozen=True, eq=False)
class Inquiry:
    study: Study
    asked: Plan  # the user's plan, with the sizes that were assumed
    notes: tuple[str, ...]

    @property
    def model(self) -> nn.Module:
        return self.study.model

    @cached_property
    def outcome(self) -> Outcome:
        """What `compile` would choose, or else the nearest miss."""
        return best(self.study, self.asked)

    @property
    def title(self) -> str:
        """That of the outcome's generated code."""
        return title(self.model, self.outcome.call, self.outcome.plan)


def inquire(
    model: nn.Module, plan: Plan, example: Arguments | None = None, *, open_batch: bool = False
) -> Inquiry:
    """With `open_batch`, none is assumed, since a search will try several. The model is left as it was."""
    if not isinstance(model, nn.Module):
        raise ParcompError(f"explain takes a torch.nn.Module, not a {type(model).__name__}")
    notes: list[str] = []
    model = _for_training(model, notes)
    check_arguments(model, plan, example, None, None)
    asked = plan if example is not None else _with_sizes(model, plan, open_batch, notes)
    traced = asked
    if example is None:
        # Only a plan with sizes gets a training call guessed for it.
        traced = replace(asked, batch=2) if asked.batch is None and asked.global_tokens is None else asked
        if not _reads_text(model):
            example = huggingface.guessed_example(model, min(asked.batch or 1, 2), asked.seq_len or 8)
            notes += [f"No example is given: assuming {_described(example)}."] if example else []
    notes += _beyond_positions(model, asked.seq_len)
    return Inquiry(Study.offline(model, traced, example), asked, tuple(notes))


def _for_training(model: nn.Module, notes: list[str]) -> nn.Module:
    """The model itself where it can be, since a copy of a large one takes a while."""
    is_compiled = isinstance(vars(model).get("forward"), Installed)
    if model.training and not is_compiled and len({p.is_meta for p in model.parameters()}) < 2:
        return model
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return model  # to be refused
    with torch.inference_mode(False):
        copy = skeleton(model, lambda x, _: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    if not model.training:  # Otherwise, a part in eval mode is so on purpose.
        notes.append("The model is in eval mode: these figures are for training, as after model.train().")
        copy.train()
    return copy


def _with_sizes(model: nn.Module, plan: Plan, open_batch: bool, notes: list[str]) -> Plan:
    assumed: dict[str, Any] = {}
    if plan.batch is None and plan.global_tokens is None and not open_batch:
        assumed["batch"] = 1
    if plan.seq_len is None and _reads_text(model):
        assumed["seq_len"] = min(_positions(model) or _LONGEST_ASSUMED, _LONGEST_ASSUMED)
    if assumed:
        sizes = " and ".join(f"{field}={n}" for field, n in assumed.items())
        notes.append(f"The plan has no {' or '.join(assumed)}: assuming {sizes}.")
    return replace(plan, **assumed)


def _reads_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def _positions(model: nn.Module) -> int | None:
    parts = huggingface.pretrained_parts(model)
    count = getattr(parts[0].config.get_text_config(), "max_position_embeddings", None) if parts else None
    return count if isinstance(count, int) and count > 0 else None


def _beyond_positions(model: nn.Module, length: int | None) -> list[str]:
    """A trace has no values, so it does not see an index run off the end of a table."""
    positions = _positions(model)
    if positions is None or length is None or length <= positions:
        return []
    vocabulary = getattr(huggingface.pretrained_parts(model)[0].config.get_text_config(), "vocab_size", None)
    return [
        f"seq_len={length} is beyond the {positions} positions that {name} has learned. "
        "A real call would fail until that table is enlarged."
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and 0 <= module.num_embeddings - positions <= _POSITION_OFFSET
        and (module.num_embeddings != vocabulary or "pos" in name.rpartition(".")[2])
    ]


def _described(example: Mapping[str, torch.Tensor]) -> str:
    return ", ".join(f"{name} with rows of {list(x.shape[1:])}" for name, x in example.items() if x.ndim > 1)
