"""From a model and a plan to the study that prices them, with a note of everything that had to be assumed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from parcomp.api import check_arguments
from parcomp.dispatch import check_limits
from parcomp.errors import ParcompError
from parcomp.example import Arguments
from parcomp.plan import Plan, resolve
from parcomp.plan.machine import Machine
from parcomp.plan.resolution import check_priceable
from parcomp.planner.outcome import Outcome
from parcomp.planner.search import Progress, best, search
from parcomp.planner.study import Study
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
    has_example: bool = False  # of the user's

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

    def code(self) -> str:
        """The module that rank 0 would run on a GPU."""
        return self.study.source(self.outcome, self.title, "cuda")

    def ranking(self, progress: Progress | None = None) -> list[Outcome]:
        """The plans that fit, the fastest first, or else the nearest misses."""
        found, call = search(self.study, self.asked, progress, batches=True), self.study.example.call
        if self.has_example and call.main is not None:
            # `compile` would refuse the example under a smaller batch.
            rows = call.tensors[call.main].shape[0]
            found = [x for x in found if (x.plan.batch or rows) >= rows] or search(self.study, self.asked)
        return [outcome for outcome in found if outcome.fits] or found


def inquire(
    model: nn.Module,
    plan: Plan,
    example: Arguments | None = None,
    *,
    open_batch: bool = False,
    after: Inquiry | None = None,
) -> Inquiry:
    """With `open_batch`, none is assumed, since a search will try several. The model is left as it was.

    The trace of `after`, an inquiry about the same model and example, is used again if the plan allows.
    """
    if not isinstance(model, nn.Module):
        raise ParcompError(f"explain takes a torch.nn.Module, not a {type(model).__name__}")
    notes: list[str] = []
    model = _as_before_compile(model)
    check_arguments(model, plan, example, None, None)
    check_priceable(plan)
    asked = plan if example is not None else _with_sizes(model, plan, open_batch, notes)
    traced, is_given = asked, example is not None
    if example is None:
        # Only a plan with sizes gets a training call guessed for it.
        traced = replace(asked, batch=2) if asked.batch is None and asked.global_tokens is None else asked
        if not _reads_text(model):
            example = huggingface.guessed_example(model, min(asked.batch or 1, 2), asked.seq_len or 8)
            notes += [f"No example is given: assuming {_described(example)}."] if example else []
    notes += _beyond_positions(model, asked.seq_len)
    if after is None or _traced_fields(after.asked) != _traced_fields(asked):
        study = Study.offline(model, traced, example)
    else:
        study = after.study.on(Machine.described(asked))
        if is_given:
            check_limits(study.example.call, asked)
    rigid = (x for x, can in zip(("batch", "seq_len"), study.example.stretches, strict=True) if not can)
    notes += [
        f"The example cannot take {x}={n}: its own is priced." for x in rigid if (n := getattr(asked, x))
    ]
    if not model.training:
        mode = "as after model.train()" if study.model.training else "in that mode too"
        notes.append(f"The model is in eval mode. These figures are for training, {mode}.")
    return Inquiry(study, asked, tuple(notes), is_given)


def _traced_fields(plan: Plan) -> Plan:
    own = Plan(precision=plan.precision, kernels=plan.kernels, keep_logits=plan.keep_logits, split=plan.split)
    return resolve(own, world=1, on_gpu=True)


def _as_before_compile(model: nn.Module) -> nn.Module:
    """A copy on meta of one that is compiled or partly on meta. Another is not worth the time of a copy."""
    is_compiled = isinstance(vars(model).get("forward"), Installed)
    is_mixed = len({p.is_meta for p in model.parameters()}) > 1
    if not (is_compiled or is_mixed) or any(map(nn.parameter.is_lazy, model.parameters())):
        return model
    with torch.inference_mode(False):
        return skeleton(model, lambda x, _: torch.empty(x.shape, dtype=x.dtype, device="meta"))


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
