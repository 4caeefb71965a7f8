"""Refuses the uses of a compiled model that would otherwise go wrong without a word, or hang."""

import functools
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parcomp.errors import ParcompError
from parcomp.runtime.sharded import ShardedTensor
from parcomp.runtime.shards import Shards
from parcomp.runtime.turns import count_step

# Parameters that compile has taken out of a model, and their names.
_replaced = WeakIdKeyDictionary()
_shards: weakref.WeakSet[Shards] = weakref.WeakSet()
# Optimizers of compiled models, and whether each has a step that began and did not end.
_stepping: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()
_compiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


def install(model: nn.Module, shards: Shards, replaced: Mapping[str, nn.Parameter]) -> None:
    _watch_optimizers_and_wrappers()
    _compiled.add(model)
    _replaced.update({parameter: name for name, parameter in replaced.items()})
    _shards.add(shards)
    for name, parameter in shards.parameters.items():
        if parameter.requires_grad:
            torch.Tensor.register_hook(parameter, functools.partial(_refuse_gradient, name))
    vars(model)["_apply"] = _conversion(weakref.ref(model), shards.mesh.world.size)


def _refuse_gradient(name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise ParcompError(
            f"{name} is used in the loss outside the model's forward, where its gradient would not be "
            "averaged over ranks. Compute that term in forward, or use the optimizer's weight decay."
        )


def _conversion(reference: Callable[[], Any], ranks: int) -> Callable[..., nn.Module]:
    """`to`, `half` and `to_empty` would ruin the buffers that they reach before a parameter stops them."""

    def apply(convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        model = reference()
        _check_trainer(ranks)
        for dtype, device in {(parameter.dtype, parameter.device) for parameter in model.parameters()}:
            probe = torch.empty(0, dtype=dtype, device=device)
            if convert(probe) is not probe:
                raise ParcompError(
                    "a compiled model cannot be moved or cast. It runs on its rank's device, in the plan's "
                    "precision."
                )
        return type(model)._apply(model, convert, *args, **kwargs)

    return apply


def _check_trainer(ranks: int) -> None:
    """Moving the model is the first thing that the stock Trainer does to it, and parcomp's never does."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)
    )
    if ("transformers.trainer", "_move_model_to_device") not in callers:
        return
    if ranks > 1:
        raise ParcompError(
            "transformers.Trainer would wrap this compiled model in DistributedDataParallel, and save one "
            "rank's part of it. Use its subclass parcomp.Trainer, which takes the same arguments."
        )
    warnings.warn(
        "transformers.Trainer cannot save the checkpoints of a compiled model. Use parcomp.Trainer.",
        stacklevel=2,
    )


@functools.cache
def _watch_optimizers_and_wrappers() -> None:
    register_optimizer_step_pre_hook(_check_step)
    register_optimizer_step_post_hook(_end_step)
    register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A wrapper takes the model as a submodule before it broadcasts or flattens anything."""
    kind = next((kind.__name__ for kind in type(parent).__mro__ if kind.__name__ in _WRAPPERS), None)
    if kind and child is not None and any(module in _compiled for module in child.modules()):
        raise ParcompError(
            f"a compiled model cannot be wrapped in {kind}: it shards its weights and averages its gradients "
            "itself. Call it as it is; and in place of transformers.Trainer use its subclass parcomp.Trainer."
        )


def _check_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for shards in (x for x in _shards if x.is_spoilt):
        if not set(map(id, shards.parameters.values())).isdisjoint(map(id, _parameters(optimizer))):
            shards.check_gradients()
    waiting = (x for x in _shards if x.unsynced and x.mesh.replica_group is not None)
    unsynced = {id(p) for shards in waiting for p in shards.parameters.values()}
    for group in optimizer.param_groups if _replaced or unsynced else ():
        for parameter in group["params"]:
            if parameter in _replaced:
                raise ParcompError(
                    f"this optimizer holds {_replaced[parameter]} from before parcomp.compile, so its "
                    "steps would not reach the model. Build the optimizer after compile."
                )
            if id(parameter) in unsynced and parameter.grad is not None:
                raise ParcompError(
                    "the last backward ran inside no_sync, so a step would give the replicas different "
                    "weights. Run the last micro-batch outside no_sync."
                )
    _begin_step(optimizer, has_closure=any(x is not None for x in (*args[1:], *kwargs.values())))


def _begin_step(optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
    """What a closure raises comes before any update, and leaves nothing half done."""
    if _stepping.get(optimizer) and not _is_nested(optimizer):
        raise ParcompError(
            "this optimizer's last step raised, and may have updated only a part of its state and of the "
            "weights. Load a checkpoint. If it ran out of memory, set the plan's optimizer_bytes to its "
            "state's bytes for each parameter, and pass fused=True, which needs no temporaries."
        )
    if not has_closure and _holds_shards(optimizer):
        if optimizer not in _stepping:
            optimizer.register_load_state_dict_post_hook(_forget_step)
        _stepping[optimizer] = True


def _end_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _holds_shards(optimizer) and not _is_nested(optimizer):
        _forget_step(optimizer)
        count_step(x.ownership.name for x in _parameters(optimizer) if isinstance(x, ShardedTensor))


def _forget_step(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _stepping:
        _stepping[optimizer] = False


def _is_nested(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass's step that calls its parent's passes the hooks twice."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(x.f_code.co_name == "step" and x.f_locals.get("self") is optimizer for x in frames)


def _holds_shards(optimizer: torch.optim.Optimizer) -> bool:
    """With or without gradients: a rank that steps on none has skipped a batch, and not its scheduler."""
    return any(isinstance(parameter, ShardedTensor) for parameter in _parameters(optimizer))


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
