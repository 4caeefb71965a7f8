"""Traces a `torch.autograd.Function` with its own backward, which torch.export would forget.

Its forward is traced in line, without gradients. One operator, `own_backward`, then ties the results to the
arguments. Differentiating that operator traces the Function's backward, and leaves nothing else of it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from parcomp.ir.sizes import SYMBOLIC
from parcomp.torch_private import FakeTensor, pytree
from parcomp.trace.applying import applying_in_python
from parcomp.trace.signature import PLAIN
from parcomp.trace.watch import Refused, Watch, is_kept_whole

_INSTEAD = "Write it with plain operators, or as a torch.library.custom_op."


@dataclass(frozen=True)
class _Slot:
    """Stands for one of the operator's tensors or sizes."""

    kind: str
    index: int


@dataclass(frozen=True)
class _Backward:
    """All that one application's backward needs, but for tensors and sizes."""

    function: Any
    compute: torch.dtype
    context: dict[str, Any]
    grads: tuple[Any, ...]  # for each result: its slot if it takes a gradient, else the kept tensor's or None


# By name, so that a graph can refer to one, and equal layers refer to the same.
_BACKWARDS: dict[str, _Backward] = {}


class _Context:
    """The `ctx` of both passes."""

    def __init__(self, **state: Any) -> None:
        vars(self).update(state)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Only forward-mode differentiation would read them."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Refused("its torch.autograd.Function changes an argument in place. Return a new tensor.")


@contextmanager
def following_functions(compute: torch.dtype) -> Iterator[None]:
    # `Function.apply` passes the call to this base, so an alias of it that was taken earlier is followed too.
    base: Any = Function.__base__
    tracer = threading.get_ident()
    versions: list[tuple[type, Tensor, int]] = []

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if is_kept_whole(function) or threading.get_ident() != tracer:
            return super(base, function).apply(*args, **kwargs)
        has_gradient = torch.is_grad_enabled() and any(
            isinstance(x, Tensor) and x.requires_grad for x in args
        )
        if not has_gradient or _only_keeps_inputs(function):
            # torch turns gradients off for its forward too, but in a way that leaves no mark in the graph.
            with torch.no_grad():
                return super(base, function).apply(*args, **kwargs)
        _check(function, kwargs)
        returned, kept = _apply(function, args, compute)
        versions.extend((function, x, x._version) for x in kept)
        return returned

    base.apply = classmethod(apply)
    try:
        with applying_in_python():
            yield
    finally:
        del base.apply
    for function, tensor, version in versions:
        if tensor._version != version:
            raise _refusal(function, "that keeps a tensor which forward later changes", "Keep a clone.")


def _only_keeps_inputs(function: type) -> bool:
    """Part of non-reentrant checkpointing in torch 2.11. Under `no_grad` it switches that off."""
    return (function.__module__, function.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")


def _refusal(function: type, cause: str, instead: str = _INSTEAD) -> Refused:
    return Refused(f"it uses {function.__qualname__}, a torch.autograd.Function {cause}. {instead}")


def _check(function: type, kwargs: dict[str, Any]) -> None:
    if function.__module__ == "torch.utils.checkpoint":
        raise Refused("it uses reentrant checkpointing. Remove that, and set the plan's recompute.")
    if function.__module__.startswith("torch.") or kwargs:
        raise _refusal(function, "whose backward a graph cannot hold")
    for owner in function.__mro__[: function.__mro__.index(Function)]:
        for name, value in vars(owner).items():
            is_state = not name.startswith("__") and not hasattr(value, "__get__") and not callable(value)
            if is_state and not hasattr(Function, name):
                cause = f"that keeps {name!r} on its class, where a change would go unseen"
                raise _refusal(function, cause, "Pass it to apply.")


def _apply(function: Any, args: tuple[Any, ...], compute: torch.dtype) -> tuple[Any, list[Tensor]]:
    """What the Function returns, and the tensors that it keeps for its backward."""
    needed = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    ctx = _Context(needs_input_grad=needed, saved_tensors=(), non_differentiable=(), materialize_grads=True)
    with torch.no_grad():
        if function.setup_context is Function.setup_context:
            returned = function.forward(ctx, *args)
        else:
            returned = function.forward(*args)
            function.setup_context(ctx, args, returned)
    results = returned if isinstance(returned, tuple) else (returned,)
    excluded = vars(ctx).pop("non_differentiable")
    held: dict[str, list[Any]] = {"results": [], "kept": [], "sizes": []}

    def hold(kind: str, value: Any) -> _Slot:
        held[kind].append(value.detach() if isinstance(value, Tensor) else value)
        return _Slot(kind, len(held[kind]) - 1)

    def keep(value: Any) -> Any:
        if isinstance(value, Tensor | torch.SymInt):
            return hold("kept" if isinstance(value, Tensor) else "sizes", value)
        if not isinstance(value, (*PLAIN, *SYMBOLIC)):
            raise _refusal(function, f"that keeps a {type(value).__name__} for its backward")
        return value.node.pytype(value) if isinstance(value, SYMBOLIC) else value

    def takes_gradient(x: Any) -> bool:
        return (x.is_floating_point() or x.is_complex()) and not any(x is other for other in excluded)

    slots = tuple(
        hold("results" if takes_gradient(x) else "kept", x) if isinstance(x, Tensor) else None
        for x in results
    )
    name = _register(_Backward(function, compute, _mapped(keep, vars(ctx)), slots))
    if held["results"]:
        inputs = [x for x, is_needed in zip(args, needed, strict=True) if is_needed]
        held["results"] = torch.ops.parcomp_trace.own_backward(inputs, *held.values(), name)
    tied = tuple(held[s.kind][s.index] if s else x for x, s in zip(results, slots, strict=True))
    kept = [x for x in pytree.tree_leaves(vars(ctx)) if isinstance(x, Tensor)]
    return tied if isinstance(returned, tuple) else tied[0], kept


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map`, but it looks inside a `torch.Size`, and keeps one that holds slots as a tuple."""
    if type(value) is dict:
        return {key: _mapped(change, x) for key, x in value.items()}
    if type(value) in (list, tuple, torch.Size):
        items = [_mapped(change, x) for x in value]
        return items if type(value) is list else tuple(items)
    return change(value)


def _register(backward: _Backward) -> str:
    for name, known in _BACKWARDS.items():
        # By repr, since 1, 1.0 and True are equal.
        if known.function is backward.function and repr(known) == repr(backward):
            return name
    name = f"{backward.function.__name__}_{len(_BACKWARDS)}"
    _BACKWARDS[name] = backward
    return name


class _Dependence(TorchFunctionMode):
    """Follows which tensors are computed from the values of some."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        super().__init__()
        self.found = {id(x): x for x in sources}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        reads_values = not name.endswith("_like") and not name.startswith("new_")
        given = args[:1] if name in ("to", "type_as", "expand_as", "view_as") else (args, kwargs)
        if reads_values and any(id(x) in self.found for x in pytree.tree_leaves(given)):
            made = pytree.tree_leaves(args[0] if name == "__setitem__" else result)
            self.found |= {id(x): x for x in made if isinstance(x, Tensor)}
        return result


def _differentiate(backward: _Backward, held: dict[str, Sequence[Any]]) -> list[Tensor | None]:
    """Runs the Function's backward. The `results` that are held are their gradients."""
    function, wanted = backward.function, backward.context["needs_input_grad"]
    state = _mapped(lambda x: held[x.kind][x.index] if isinstance(x, _Slot) else x, backward.context)

    def gradient(slot: _Slot | None) -> Tensor | None:
        if slot is None or slot.kind == "results":
            return held["results"][slot.index] if slot else None
        return torch.zeros_like(held["kept"][slot.index]) if state["materialize_grads"] else None

    def observe() -> object:
        leaves, structure = pytree.tree_flatten((state, held))
        return structure, [(id(x), getattr(x, "_version", 0)) for x in leaves]

    before, grads = observe(), list(map(gradient, backward.grads))
    dependence = _Dependence([x for x in held["results"] if x is not None])
    # What follows a pipeline's microbatches comes here in every backward, and a watch seeds the generator.
    is_traced = any(isinstance(x, FakeTensor) for x in held["results"])
    with Watch(backward.compute) if is_traced else nullcontext() as watch, dependence:
        returned = function.backward(_Context(**state), *grads)
    if watch:
        watch.check(())
    if observe() != before:
        raise _refusal(function, "whose backward changes what it is given", "Work on a copy.")
    returned = returned if isinstance(returned, tuple) else (returned,)
    found = [x for x, is_wanted in zip(returned[: len(wanted)], wanted, strict=True) if is_wanted]
    # A compiled backward finds what it reaches by following the gradients that came in.
    if any(x is not None and id(x) not in dependence.found for x in found):
        cause = "whose backward returns a gradient that is not made from those it is given"
        raise _refusal(function, cause, "Return None for no gradient, and add an auxiliary loss to the loss.")
    return found


class _Tie(Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, held: dict[str, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.own, ctx.held = backward, held
        ctx.set_materialize_grads(backward.context["materialize_grads"])
        return tuple(x.detach() for x in held["results"])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_differentiate(ctx.own, ctx.held | {"results": grads})


def _own_backward(inputs: list[Tensor], results: Any, kept: Any, sizes: Any, name: str) -> list[Tensor]:
    return list(_Tie.apply(_BACKWARDS[name], {"results": results, "kept": kept, "sizes": sizes}, *inputs))


_library = torch.library.Library("parcomp_trace", "FRAGMENT")
_library.define(
    "own_backward(Tensor[] inputs, Tensor[] results, Tensor[] kept, SymInt[] sizes, str name) -> Tensor[]"
)
# Export keeps a composite operator whole, and the joint trace looks inside it.
_library.impl("own_backward", _own_backward, "CompositeImplicitAutograd")
