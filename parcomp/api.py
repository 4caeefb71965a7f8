"""`parcomp.compile`."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from parcomp import generation, guards
from parcomp.dispatch import Dispatcher
from parcomp.errors import ParcompError, PlanError, TraceError
from parcomp.example import Arguments
from parcomp.kernels import te
from parcomp.kernels.backend import start_triton
from parcomp.loading import fill, with_exact_buffers
from parcomp.passes.schedule import itinerary
from parcomp.plan import Plan
from parcomp.pretrained import saving
from parcomp.pretrained.sources import Stored, find_weights
from parcomp.runtime import state_dicts
from parcomp.runtime.agreement import together
from parcomp.runtime.mesh import World, build_mesh, join_world
from parcomp.runtime.shards import Shards
from parcomp.settling import Settling
from parcomp.swapping import swap_tensors
from parcomp.trace.settings import ATTACHED
from parcomp.trace.skeleton import Installed
from parcomp.variant import build_variant

Model = TypeVar("Model", bound=nn.Module)

_LONGEST_TIMEOUT = 366 * 24 * 3600


def compile(
    model: Model,
    plan: Plan | None = None,
    *,
    example: Arguments | None = None,
    weights: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    timeout: float | None = None,
) -> Model:
    """Shards and compiles a model in place, and returns it. Every rank calls this.

    `example` is one call's arguments, as a tuple or as a dict of keywords. A transformers model needs none.
    Without one, another model is traced at its first call, and cannot have `tp`, `cp`, `ep` or `pp`.
    `weights` is a Hugging Face id or a folder of safetensors, of which each rank reads its own part. `seed`
    decides the other initial weights of a model built on `meta`; a model that holds weights starts from rank
    0's. `timeout` is how many seconds a rank of this job waits for others before all fail, by default the
    default process group's. If this raises, the model is as it was.
    """
    is_valid = timeout is None or (type(timeout) in (int, float) and 0 < timeout <= _LONGEST_TIMEOUT)
    world = join_world(timeout if is_valid else None)
    start_triton(world.device)
    with together(world) as facts:
        if not is_valid:
            raise ParcompError(f"timeout is {timeout!r}. Pass a positive number of seconds, up to a year's.")
        check_arguments(model, plan, example, weights, seed)
        if plan and plan.kernels == "te":
            te.require(world.device)
        facts["weights"] = "no weights=" if weights is None else "weights= given"
    with torch.inference_mode(False):
        stored = Stored() if weights is None else find_weights(model, weights, world)
    with with_exact_buffers(model):
        return _compile(model, plan, example, stored, seed, world)


def _compile(
    model: Model, plan: Plan | None, example: Arguments | None, stored: Stored, seed: int | None, world: World
) -> Model:
    with together(world), torch.inference_mode(False), torch.enable_grad():
        settling = Settling(model, plan or Plan(), example, world)
    settling.hear_from_first_rank()
    with together(world) as facts, torch.inference_mode(False), torch.enable_grad():
        target, traced, balanced = settling.finish()
        plan, storage, code = target.plan, target.storage, ""
        variant = traced and build_variant(
            model, traced.call, traced.trace, traced.returned, target, balanced
        )
        if traced and variant:
            planned = settling.planned_call(traced, plan)
            shapes = planned.shapes if variant.domain.holds(planned.shapes) else traced.call.shapes
            code = variant.executables.at(variant.domain.sizes(shapes)).source
        if storage.fp8 and all(slot.fp8.scale is None for _, _, slot in storage.slots()):
            warnings.warn(
                "no matrix of this model qualifies for precision='fp8', so it computes in bf16. "
                "parcomp.explain gives each one's reason.",
                stacklevel=2,
            )
        facts["plan"] = "\n".join(
            f"{k}={v!r}" for k, v in (dataclasses.asdict(plan) | {"seed": seed}).items()
        )
        facts["layout"] = "\n".join(
            f"{s.name}{list(s.whole_shape)} in unit {unit}, trained={trained}, split={s.split}"
            + f", fp8 scale={s.fp8.scale}, gathered in fp8={s.fp8.is_gathered}" * storage.fp8
            for unit, trained, s in storage.slots()
        )
        facts["stages"] = "\n".join(map(str, storage.stages))
        facts["buffers"] = "\n".join(f"{name}: {b.dtype}{list(b.shape)}" for name, b in model.named_buffers())
        facts["order of collectives"] = "\n".join(map(str, itinerary(storage, plan)))

    with torch.inference_mode(False), torch.no_grad():
        holders = map(storage.holders, range(len(storage.units)))
        mesh = build_mesh(world, plan, ties={places for places in holders if len(places) > 1})
        with together(world):  # One rank alone may run out of memory.
            shards = Shards(storage, mesh, plan, seed)
        buffers = fill(model, shards, seed, stored.tensors)
    guards.install(model, shards, replaced=dict(model.named_parameters()))
    swap_tensors(model, {**shards.parameters, **buffers})
    stored.mark(model)
    saving.install(model, world)
    state_dicts.install(model)
    generation.install(model, shards, target)
    dispatcher = Dispatcher(model, target, shards)
    vars(model).update(
        forward=dispatcher,
        plan=plan,
        data_rank=mesh.data_rank,
        data_size=world.size // mesh.call_size,
        generated_code=code,
        num_items=dispatcher.num_items,
        no_sync=dispatcher.no_sync,
    )
    if traced and variant:
        with torch.enable_grad():
            dispatcher.remember(traced.call, variant)
    return model


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan | None):
        raise PlanError(
            f"plan is a {type(plan).__name__}. Pass parcomp.Plan(...) or parcomp.Plan.load(path)."
        )


def check_arguments(model: object, plan: object, example: object, weights: object, seed: object) -> None:
    if not isinstance(model, nn.Module):
        raise ParcompError(f"compile takes a torch.nn.Module, not a {type(model).__name__}")
    check_plan(plan)
    if not isinstance(example, tuple | Mapping | None):
        raise ParcompError(
            f"example is a {type(example).__name__}. Pass a tuple of arguments or a dict of keywords."
        )
    if not isinstance(weights, str | os.PathLike | None):
        raise ParcompError(
            f"weights is a {type(weights).__name__}. Pass a Hugging Face id or a folder. For a state dict, "
            "call load_state_dict on the compiled model."
        )
    if isinstance(seed, bool) or not isinstance(seed, int | None):
        raise ParcompError(f"seed is a {type(seed).__name__}. Pass a whole number.")
    if any(isinstance(vars(module).get("forward"), Installed) for module in model.modules()):
        raise ParcompError(
            "the model, or a part of it, is compiled already. Compile a model once, as a whole."
        )
    for name in ATTACHED:
        if name in dir(model):
            raise ParcompError(
                f"the model has an attribute {name!r}, which compile would replace. Rename it."
            )
    blank = [name for name, p in model.named_parameters() if p.is_meta]
    if weights is None and 0 < len(blank) < len(list(model.parameters())):
        raise ParcompError(
            f"{blank[0]} is on meta and other parameters are not, as after a load that missed it. "
            "Give it values, pass weights=, or build the whole model on meta."
        )
    for name, p in model.named_parameters():
        if isinstance(p, nn.UninitializedParameter):
            raise ParcompError(f"{name} belongs to a lazy module. Call the model once, then compile it.")
        if type(p) is not nn.Parameter or p.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ParcompError(
                f"{name} is a {type(p).__name__} of {p.dtype}. "
                "Parameters must be plain, in fp32, bf16 or fp16."
            )
        if p._backward_hooks or p._post_accumulate_grad_hooks:
            raise TraceError(f"{name} has a hook, which the compiled backward would never call. Remove it.")
