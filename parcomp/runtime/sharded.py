"""The tensor that users hold as a parameter: a global shape, and the boxes of it that this rank owns."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.runtime import collectives, shortage
from parcomp.runtime.boxes import Box, paste
from parcomp.runtime.sharded_ops import needs_whole, rule_for
from parcomp.runtime.turns import turn
from parcomp.torch_private import (
    OpOverload,
    clipping_foreach_types,
    disabled_torch_function,
    make_wrapper_subclass,
    optimizer_foreach_types,
)


@dataclass(frozen=True)
class Ownership:
    """This rank's boxes of a tensor, of which the ranks of `group` count each element exactly once.

    `copies` are those of its boxes that another rank holds too, and counts.

    Without a group this rank owns every element, and nothing is ever communicated.
    """

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    group: dist.ProcessGroup | None
    copies: tuple[Box, ...] = ()
    device: torch.device | None = None  # where the group communicates, if not wherever the tensor is
    name: str = field(default="a tensor", compare=False)  # of the parameter that is so divided

    @cached_property
    def counted(self) -> tuple[Box, ...]:
        return tuple(box for box in self.boxes if box not in self.copies)

    def counted_elements(self, local: torch.Tensor) -> torch.Tensor:
        if not self.copies:
            return local
        return torch.cat([local[:0], *(box.within(local).reshape(-1) for box in self.counted)])

    @cached_property
    def local_numel(self) -> int:
        return sum(box.numel for box in self.boxes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Immutable, and a process group cannot be copied.


def _refused(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise needs_whole(f"{name}()")

    return method


class ShardedTensor(torch.Tensor):
    """A tensor of the global shape that stores only `local`: the elements of its boxes.

    Elementwise operators and whole-tensor norms work (see sharded_ops). Everything else raises.
    """

    local: torch.Tensor
    ownership: Ownership

    __torch_function__ = disabled_torch_function

    def __new__(cls, local: torch.Tensor, ownership: Ownership, requires_grad: bool = False) -> Self:
        if local.shape != (ownership.local_numel,):
            raise ValueError(f"boxes of {ownership.local_numel} elements cannot be held in {local.shape}")
        self = make_wrapper_subclass(
            cls, ownership.shape, dtype=local.dtype, device=local.device, requires_grad=requires_grad
        )
        self.local = local
        self.ownership = ownership
        return self

    def __init__(self, local: torch.Tensor, ownership: Ownership, requires_grad: bool = False) -> None:
        """A wrapper subclass is complete when `__new__` returns; this states the signature."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return rule_for(op)(cls, op, args, kwargs or {})
        except torch.OutOfMemoryError as error:
            if forecast := shortage.Forecast.latest():
                shortage.explain(error, forecast.account)
            raise

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        grad = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"ShardedTensor(shape={self.ownership.shape}, dtype={self.dtype}, device='{self.device}', "
            f"owns {self.ownership.local_numel} of {self.numel()} elements{grad})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self)(self.local.clone(), self.ownership, self.requires_grad)
        # Among the other attributes is the flag that makes an instance an nn.Parameter.
        others = {name: value for name, value in vars(self).items() if name not in ("local", "ownership")}
        vars(twin).update(copy.deepcopy(others, memo))
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ParcompError(
            "A sharded tensor cannot be pickled or passed to torch.save: this rank holds only part of it. "
            "Use parcomp.save or save_pretrained, or call parcomp.full(tensor) on every rank and save that."
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `p.data -= x` and a `module.to(...)` that changes nothing both assign a tensor to itself.
        if not (isinstance(value, ShardedTensor) and value.local is self.local):
            raise ParcompError(
                "The data of a sharded tensor cannot be replaced, moved or cast: it is part of the buffer "
                "that the compiled model reads. Write to it with tensor.data.copy_(value), read it with "
                "parcomp.full(tensor), and choose the compute dtype with the plan's precision."
            )

    def register_hook(self, hook: Any) -> NoReturn:
        raise ParcompError(
            "A hook on a sharded tensor would never be called: gradients are written and reduced outside "
            "autograd. Use .grad after backward instead, or parcomp.full(parameter.grad) for all of it."
        )

    register_post_accumulate_grad_hook = register_hook

    # These reach for the wrapper's own memory, which does not exist, without passing the dispatcher.
    numpy = _refused("numpy")
    tolist = _refused("tolist")
    data_ptr = _refused("data_ptr")
    const_data_ptr = _refused("const_data_ptr")
    untyped_storage = _refused("untyped_storage")
    apply_ = _refused("apply_")
    map_ = _refused("map_")
    map2_ = _refused("map2_")
    __dlpack__ = _refused("__dlpack__")


# torch picks its foreach paths by exact type.
for _types in (optimizer_foreach_types, clipping_foreach_types):
    if ShardedTensor not in _types:
        _types.append(ShardedTensor)  # type: ignore[arg-type]


def full(tensor: torch.Tensor) -> torch.Tensor:
    """A detached copy of the whole of a sharded tensor, on every rank. All ranks must call it.

    A plain tensor comes back as it is.
    """
    if not isinstance(tensor, ShardedTensor):
        return tensor
    ownership = tensor.ownership
    whole = tensor.local.new_zeros(ownership.shape)
    paste(whole, ownership.counted, tensor.local)
    if ownership.group is not None and whole.numel():
        # Each byte comes from one rank and is zero elsewhere, so a sum of bytes keeps -0.0 and NaN payloads,
        # and no rank needs to know another's boxes.
        with turn(f"parcomp.full of {ownership.name}, {whole.dtype}{list(whole.shape)}"):
            collectives.all_reduce_sum_on(ownership.device, whole.view(-1).view(torch.uint8), ownership.group)
    return whole
