"""Does what a case says with one data rank's model, compiled or not, and records what can be compared."""

import contextlib
import warnings
from typing import NamedTuple
from unittest import mock

import torch

import parcomp
from parcomp.passes.partition import rules
from tests.differential.models import build, inputs
from tests.differential.parts.foreign import ruled_product
from tests.oracle import gradients, no_sync
from tests.planner.chance import at_random


class Record(NamedTuple):
    data_rank: int
    masks: list  # for each call
    tensors: dict  # by what they are and when, and then by name


class Refused(NamedTuple):
    message: str


def own(values, data_rank):
    return values[data_rank % len(values)]


def play(case, model, data_rank, record, replayed=None, dtype=torch.float32):
    """Yields each round's number after its backward. The caller sees to the gradients, which ranks share."""
    for number, (calls, backward, then) in enumerate(case.rounds):
        losses, features = [], {}
        for call in calls:
            index = len(record.masks)
            seed = 100 * index + data_rank
            given = inputs(own(call.rows, data_rank), own(call.lengths, data_rank), seed, dtype)
            features[f"call {index}"] = given[1].requires_grad_(case.input_grad)
            model.train(call.mode != "eval")
            with torch.set_grad_enabled(call.mode != "no_grad"):
                outputs = model(*given, own(call.detours, data_rank), replayed and replayed[index])
            record.masks.append(outputs["masks"])
            values = dict(enumerate(outputs["values"]))
            record.tensors[f"outputs of call {index}"] = {i: x.detach().clone() for i, x in values.items()}
            record.tensors[f"buffers after call {index}"] = {n: x.clone() for n, x in model.named_buffers()}
            if call.mode != "no_grad":
                losses.append(loss_of(values.values(), own(call.seeded, data_rank), seed))
        order = {"together": [sum(losses)] if losses else [], "in order": losses, "reversed": losses[::-1]}
        with no_sync(model) if is_deferred(case, number) else contextlib.nullcontext():
            for loss in order[backward]:
                loss.backward()
        record.tensors[f"inputs' gradients in round {number}"] = {n: x.grad for n, x in features.items()}
        yield number, then


def loss_of(values, seeded, seed):
    """Sends each chosen output a gradient of its own, which differs between data ranks."""
    generator, live = torch.Generator().manual_seed(seed), [x for x in values if x.requires_grad]
    chosen = {"all": live, "first": live[:1], "last": live[-1:]}[seeded]
    return sum((x * (0.5 + torch.randn(x.shape, generator=generator).to(x))).sum() for x in chosen)


def has_backward(calls):
    return any(call.mode != "no_grad" for call in calls)


def is_deferred(case, number):
    """Gradients are complete only after a backward outside `no_sync`, so one has to follow."""
    following = case.rounds[number + 1 : number + 2]
    return case.rounds[number].then == "no_sync" and any(has_backward(x.calls) for x in following)


def finish_round(case, number, then, model, record):
    if not is_deferred(case, number):
        record.tensors[f"gradients after round {number}"] = gradients(model)
    if then == "step":  # Not by the gradients, whose rounding would then enter the weights.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
    if then in ("step", "zero"):
        model.zero_grad(set_to_none=then == "step")


def on_a_rank(case, fault=contextlib.nullcontext):
    model, plan = build(case.model), case.plan | ({"memory": "1GiB"} if case.placement else {})
    seed = torch.initial_seed()
    first = next(call for round in case.rounds for call in round.calls)
    example = inputs(max(2, *first.rows), max(2, *first.lengths), 0)
    example[1].requires_grad_(case.input_grad)

    def planner(program, job, budgets):
        return at_random(program, job, budgets, case.placement)

    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch("parcomp.executables.place", planner) if case.placement else contextlib.nullcontext(),
        mock.patch.dict(rules.TABLE),
        fault(),
    ):
        parcomp.register_rule(ruled_product, "..., ... -> ...")
        try:
            example = (*example, first.detours[0], None) if case.example else None
            parcomp.compile(model, parcomp.Plan(**plan), example=example)
            record = Record(model.data_rank, [], {})
            for number, then in play(case, model, model.data_rank, record):
                finish_round(case, number, then, model, record)
        except parcomp.ParcompError as error:
            return Refused(f"{type(error).__name__}: {error}")
    assert torch.initial_seed() == seed, "the generator was seeded, and later masks would repeat"
    return record
