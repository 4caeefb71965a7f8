"""The whole check, from a model's source and a plan to verdicts."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.passes.arrange import arrange
from parcomp.plan import Plan, resolve
from parcomp.plan.resolution import settled
from parcomp.verify.cases import make_cases
from parcomp.verify.launch import launch
from parcomp.verify.planning import tighten
from parcomp.verify.rank import Job, examine
from parcomp.verify.reference import Reference, references
from parcomp.verify.routing import use_every_expert
from parcomp.verify.scale import Note, fit_layers, fit_split
from parcomp.verify.shrink import shrink
from parcomp.verify.sources import Configured, Source
from parcomp.verify.subject import prepare, tensors
from parcomp.verify.verdict import Verdict, verdicts

_LARGE = 10_000_000  # parameters
_COARSE = 0.1
_PROCESS_BYTES = 400 * 2**20  # what importing torch and transformers takes


@dataclass(frozen=True)
class LocalRanks:
    """The ranks to start, and the GPUs that they are dealt out to. With none they run on the CPU."""

    ranks: int
    gpus: int


@dataclass(frozen=True)
class Report:
    architecture: str
    parameters: int
    plan: Plan
    machine: LocalRanks
    tensor_parallelism: list[str]
    verdicts: list[Verdict]
    context_parallelism: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.verdicts)


def count_gpus(device: str) -> int:
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device == "cuda" and not gpus:
        raise ParcompError("--device cuda needs a GPU, and torch finds none. Use --device cpu.")
    return gpus


def check(
    source: Source,
    plan: Plan,
    machine: LocalRanks,
    may_shrink: bool,
    timeout: float,
    note: Note,
    is_tight: bool = False,
) -> Report:
    """`plan` is one that `fit_world` has fitted to `machine.ranks`.

    The real job `is_tight` if its budget makes it recompute values that it would otherwise keep.
    """
    job, model = make_job(source, plan, machine, may_shrink, note)
    if is_tight:
        calls = [case[0][0] for case in job.cases.values()]
        job = replace(job, plan=tighten(model, job.plan, calls, machine.ranks, note))
    findings = launch(functools.partial(examine, job), machine.ranks, machine.gpus, timeout)
    for warning in dict.fromkeys(warning for own in findings for warning in own.warnings):
        note(f"Warning: {warning}")
    first, subject = findings[0], (type(model).__name__, _size(model), job.plan, machine)
    return Report(*subject, first.tensor_parallelism, verdicts(job, findings), first.context_parallelism)


def make_job(
    source: Source, plan: Plan, machine: LocalRanks, may_shrink: bool, note: Note
) -> tuple[Job, nn.Module]:
    """Everything that happens before the ranks start. Also returns the unmodified model."""
    on_gpu = machine.gpus > 0
    bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    settle = functools.partial(resolve, world=machine.ranks, on_gpu=on_gpu, supports_bf16=bf16)
    plan = settle(plan)
    in_bf16 = "bf16" in (plan.precision, plan.reduce)
    if isinstance(source, Configured):
        outline = source.on_meta()
        settle(plan, layers=_layers(outline))
        if may_shrink and _size(outline) > _LARGE:
            source, plan, outline = _shrunk(source, plan, outline, note)
        _check_memory(outline, machine)
        if in_bf16:
            source = _without_routing(source, note)
    subject = prepare(source)
    model = subject.model
    _check_memory(model, machine)
    if subject.silenced:
        note(f"Dropout is off: set {', '.join(subject.silenced)} to 0.")
    assert isinstance(plan.tp, int) and isinstance(plan.cp, int) and isinstance(plan.pp, int)
    cases = make_cases(subject, plan, machine.ranks // (plan.tp * plan.cp * plan.pp), note)
    wanted = references(model, cases, in_bf16)
    _note_blind_spots(model, list(wanted.values()), note)
    values = {name: tensor.detach() for name, tensor in tensors(model).items()}
    return Job(source, values, plan, cases, wanted), model


def _shrunk(
    source: Configured, plan: Plan, large: nn.Module, note: Note
) -> tuple[Configured, Plan, nn.Module]:
    config = shrink(source.config, max(2, settled(plan.pp) * plan.interleave))
    changes = ", ".join(_changes(source.config.to_dict(), config.to_dict()))
    source = replace(source, config=config)
    try:
        small = source.on_meta()
    except ParcompError as error:
        raise ParcompError(f"after shrinking, {error}\nUse --no-shrink, or a smaller config.") from error
    note(f"Shrunk from {_size(large):,} to {_size(small):,} parameters: {changes}.")
    plan = fit_layers(plan, _layers(large), _layers(small), note)
    return source, fit_split(plan, dict(large.named_modules()), dict(small.named_modules()), note), small


def _without_routing(source: Configured, note: Note) -> Configured:
    config, changes = use_every_expert(source.config)
    if changes:
        note(
            f"Every token goes to every expert ({', '.join(changes)}), since bf16 rounding can change "
            "a route. A check in fp32 covers the routing."
        )
    return replace(source, config=config)


def _note_blind_spots(model: nn.Module, wanted: list[Reference], note: Note) -> None:
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if unused := [name for name in trained if all(own.gradients[name] is None for own in wanted)]:
        note(f"These calls give no gradient to {len(unused)} of the trainable parameters, first {unused[0]}.")
    if (slack := max(own.typical_allowance() for own in wanted)) > _COARSE:
        note(
            f"The unmodified model is so inexact in bf16 that a gradient {slack:.0%} off would typically "
            "pass. Check it in fp32 too."
        )


def _changes(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The sizes that differ. Token ids only follow the vocabulary."""
    for name, old in before.items():
        new = after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{prefix}{name}.")
        elif type(old) is int and new != old and "_token_i" not in str(name):
            yield f"{prefix}{name} {old} -> {new}"


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _layers(model: nn.Module) -> int:
    return len(arrange(model, None, shard=1).layers)


def _check_memory(model: nn.Module, machine: LocalRanks) -> None:
    """Refuses what would certainly swap or be killed. This is a lower bound."""
    # Every rank builds the whole model in fp32. Here lie one more, and the gradients of two runs.
    needed = 4 * _size(model) * (machine.ranks + 3) + _PROCESS_BYTES * machine.ranks
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise ParcompError(
            f"checking {_size(model):,} parameters on {machine.ranks} ranks needs over "
            f"{needed / 2**30:,.0f} GiB of memory, and this machine has {present / 2**30:,.0f}. "
            "Use a smaller or shrunk model, or fewer ranks."
        )
