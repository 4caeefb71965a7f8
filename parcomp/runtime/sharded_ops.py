"""What each operator does to a sharded tensor: run on the local part, reduce a norm, or raise.

A rule is called with the sharded class first, so that this module need not import the one that uses it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from parcomp.errors import ParcompError
from parcomp.runtime import collectives
from parcomp.runtime.boxes import cut
from parcomp.runtime.draws import mix
from parcomp.runtime.turns import turn
from parcomp.torch_private import OpOverload

if TYPE_CHECKING:
    from parcomp.runtime.sharded import Ownership, ShardedTensor

    Sharded = type[ShardedTensor]
    Args = tuple[Any, ...]
    Kwargs = dict[str, Any]
    Rule = Callable[[Sharded, OpOverload, Args, Kwargs], Any]


def needs_whole(what: str) -> ParcompError:
    # FSDP has no hook at which to stop it before it cuts up a parameter.
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("torch.distributed.fsdp") for name in callers):
        return ParcompError(
            "FSDP cannot shard a compiled model, which its plan has sharded already. Call the model as it "
            "is; and in place of transformers.Trainer use its subclass parcomp.Trainer."
        )
    return ParcompError(
        f"{what} needs the whole of a sharded tensor, and each rank holds only a part. Only elementwise "
        "operators and whole-tensor norms work on the parts. Call parcomp.full(tensor) on every rank, "
        "and use what it returns, which is a detached copy."
    )


def _alias(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    # The very same local: a view made here, below autograd, would not share its version counter.
    (tensor,) = args
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False):  # A view of a normal tensor must be a normal tensor.
            return cls(tensor.local, tensor.ownership)
    return cls(tensor.local, tensor.ownership)


def _elementwise(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(_argument_names(op), args, strict=False)) | kwargs
    ownership = next(value.ownership for value in named.values() if isinstance(value, cls))
    written = _written(op)
    local = {name: _local_part(cls, op, value, ownership, name in written) for name, value in named.items()}
    if written and written != ("self",):
        # torch resizes an out= argument to fit, which would tear a local part from its buffer.
        inputs = [v.shape for name, v in named.items() if name not in written and torch.is_tensor(v)]
        if torch.broadcast_shapes(*inputs) != ownership.shape:
            raise needs_whole(f"Resizing the output of {op}")

    values = list(local.values())
    result = op(*values[: len(args)], **{name: local[name] for name in kwargs})
    if written:
        increment_version([local[name] for name in written])
        outputs = [named[name] for name in written]
    else:
        outputs = [cls(part, ownership) for part in (result if isinstance(result, tuple) else (result,))]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _foreach(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Foreach operators and fused optimizers: the tensors at one index of all lists belong together."""
    if any(isinstance(value, cls) for value in (*args, *kwargs.values())):
        raise needs_whole(f"A scalar argument of {op}")
    lists = [(at, written) for at, written in _tensor_lists(op) if args[at]]
    owners = {at: [t.ownership if isinstance(t, cls) else None for t in args[at]] for at, _ in lists}
    if len({len(column) for column in owners.values()}) > 1:
        raise ParcompError(f"The tensor lists of {op} differ in length.")

    local = list(args)
    ownerships = owners[lists[0][0]]
    if all(column == ownerships for column in owners.values()):
        # An optimizer's lists: they share their Ownership objects, so the comparison was by identity.
        for at, _ in lists:
            local[at] = [t if o is None else t.local for t, o in zip(args[at], ownerships, strict=True)]
    else:
        ownerships = [next(filter(None, row), None) for row in zip(*owners.values(), strict=True)]
        for at, written in lists:
            local[at] = [
                t if o is None else _local_part(cls, op, t, o, written)
                for t, o in zip(args[at], ownerships, strict=True)
            ]

    result = op(*local, **kwargs)
    for at, written in lists:
        if written:
            increment_version(local[at])
    if result is None:
        return None
    return [part if o is None else cls(part, o) for part, o in zip(result, ownerships, strict=True)]


def _local_part(cls: Sharded, op: OpOverload, value: Any, ownership: Ownership, written: bool) -> Any:
    """What stands for `value` when an elementwise operator runs on the boxes of `ownership`."""
    if isinstance(value, cls):
        if value.ownership is not ownership and value.ownership != ownership:
            raise needs_whole(f"{op}, on tensors that differ in shape or in how they are sharded,")
        return value.local
    if not isinstance(value, torch.Tensor):
        return value
    if written:
        raise needs_whole(f"{op}, writing into a plain tensor,")
    if value.dim() == 0:
        return value
    try:
        whole = value.expand(ownership.shape)
    except RuntimeError:
        raise needs_whole(f"{op}, on shapes {ownership.shape} and {tuple(value.shape)},") from None
    return cut(whole, ownership.boxes)


def _vector_norm(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(_argument_names(op), args, strict=False)) | kwargs
    tensor, dims = named["self"], named.get("dim")
    every_dim = not dims or sorted(d + tensor.dim() if d < 0 else d for d in dims) == [*range(tensor.dim())]
    if not every_dim or "out" in named:
        raise needs_whole("A norm with dim= or out=")
    (norm,) = _norms(cls, [tensor], named.get("ord", 2), named.get("dtype"))
    return norm.reshape((1,) * tensor.dim()) if named.get("keepdim") else norm


def _foreach_norm(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(_argument_names(op), args, strict=False)) | kwargs
    if "out" in named:
        raise needs_whole("A norm with out=")
    return _norms(cls, named["self"], named.get("ord", 2), named.get("dtype"))


def _norms(cls: Sharded, tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> list[Any]:
    """Each tensor's norm as a plain scalar, with one collective for each process group in the list."""
    if not order > 0:
        raise needs_whole(f"A norm of order {order}")
    parts = [t.ownership.counted_elements(t.local) if isinstance(t, cls) else t for t in tensors]
    members: dict[tuple[dist.ProcessGroup | None, torch.device], list[int]] = {}
    # By name, since a list that comes from a set has another order on each rank.
    names = [t.ownership.name if isinstance(t, cls) else "" for t in tensors]
    for at in sorted(range(len(tensors)), key=names.__getitem__):
        group = tensors[at].ownership.group if isinstance(tensors[at], cls) else None
        members.setdefault((group, parts[at].device), []).append(at)

    norms: dict[int, torch.Tensor] = {}
    for (group, _), indices in members.items():
        chosen = [parts[at] for at in indices]
        if group is None:
            found = list(torch._foreach_norm(chosen, order, dtype=dtype))
        else:
            first, *others = (tensors[at].ownership for at in indices)
            # A digest stands for the others, which may be hundreds.
            more = f" and {len(others)} more (#{mix(*(x.name for x in others)):x})" if others else ""
            with turn(f"the {order:g}-norm of {first.name}{more}"):
                found = _norms_across(group, first.device, chosen, order, dtype)
        norms.update(zip(indices, found, strict=True))
    return [norms[at] for at in range(len(tensors))]


def _norms_across(
    group: dist.ProcessGroup,
    device: torch.device | None,
    parts: list[torch.Tensor],
    order: float,
    dtype: torch.dtype | None,
) -> list[torch.Tensor]:
    dtypes = {part.dtype for part in parts}
    if not all(each.is_floating_point for each in dtypes):
        raise needs_whole("The norm of an integer or complex tensor")
    wide = torch.float64 if torch.float64 in (dtype, *dtypes) else torch.float32

    # An empty part has no maximum, so it never reaches the kernel; zero is neutral for every order.
    filled = [part for part in parts if part.numel()]
    found = iter(torch._foreach_norm(filled, order, dtype=wide) if filled else ())
    zero = parts[0].new_zeros((), dtype=wide)
    mine = torch.stack([next(found) if part.numel() else zero for part in parts])

    # The norm of the ranks' norms, for any order. A MAX all-reduce would be free to drop a NaN.
    everyone = mine.new_empty(group.size() * len(parts), device=device or mine.device)
    collectives.all_gather(everyone, mine.to(everyone.device), group)
    totals = torch.linalg.vector_norm(everyone.view(group.size(), len(parts)), order, dim=0).to(mine.device)
    typed = {each: totals.to(dtype or each).unbind() for each in dtypes}
    return [typed[part.dtype][at] for at, part in enumerate(parts)]


def _random(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    raise ParcompError(
        f"{op} would draw different values for each way of sharding a tensor. Draw them into "
        "parcomp.full(tensor), with one seed on all ranks, and write that back with tensor.data.copy_()."
    )


def _decompose_or_refuse(cls: Sharded, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    # Composite operators such as `to` arrive whole under inference_mode; their parts come back here.
    result = op.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise needs_whole(str(op))
    return result


_RULES: dict[str, Rule] = {
    "alias": _alias,
    "detach": _alias,
    "linalg_vector_norm": _vector_norm,
    "_foreach_norm": _foreach_norm,
    # Elementwise, though torch does not tag them so.
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like"), _elementwise),
    **dict.fromkeys(("zero_", "fill_", "copy_", "clone", "_to_copy"), _elementwise),
    **dict.fromkeys(("masked_fill", "masked_fill_", "rsub"), _elementwise),
    **dict.fromkeys(("_foreach_zero_", "_foreach_copy_"), _foreach),
    **dict.fromkeys(("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_"), _foreach),
    # Reductions, though torch tags `equal`, and the two-tensor overloads of `max` and `min`, pointwise.
    **dict.fromkeys(("equal", "_foreach_max", "_foreach_min"), _decompose_or_refuse),
}


@cache
def rule_for(op: OpOverload) -> Rule:
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in _RULES:
        return _RULES[name]
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _random
    if op.namespace != "aten":
        return _decompose_or_refuse
    if name.startswith("_foreach_"):
        single = _pointwise_overloads(name.removeprefix("_foreach_").removesuffix("_"))
        return _foreach if single and "out" not in _argument_names(op) else _decompose_or_refuse
    # Some in-place operators lack the tag that their functional form has.
    overload = op.__name__.partition(".")[2]
    if torch.Tag.pointwise in op.tags or overload in _pointwise_overloads(name.removesuffix("_")):
        return _elementwise
    return _decompose_or_refuse


def _pointwise_overloads(name: str) -> list[str]:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None:
        return []
    return [each for each in packet.overloads() if torch.Tag.pointwise in getattr(packet, each).tags]


@cache
def _argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def _written(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


@cache
def _tensor_lists(op: OpOverload) -> tuple[tuple[int, bool], ...]:
    """The position of each list of elementwise operands, and whether it is written."""
    return tuple(
        (at, argument.name in _written(op))
        for at, argument in enumerate(op._schema.arguments)
        # A fused optimizer's step counts are plain scalars that every rank keeps for itself.
        if str(argument.type) == "List[Tensor]" and argument.name != "state_steps"
    )
