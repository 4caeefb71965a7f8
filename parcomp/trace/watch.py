"""Watches a model's torch calls while it is traced, and refuses what a graph would silently drop."""

import inspect
import random
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from parcomp.torch_private import pytree, saving_hook
from parcomp.trace.chance import Certainties
from parcomp.trace.dtypes import call_mixed
from parcomp.trace.sizes import decide_signs, with_plain_ones

# No model would choose one of these, so a forward that seeds is noticed. Fake tensors draw nothing, so each
# call moves on to the next, and a forward that puts back an earlier state is noticed too.
_SEEDS = range(0x7A3F_19C4_0000_0000, 0x7A3F_19C5_0000_0000)

_HOOK = "it puts a hook on a tensor, which the compiled backward would never call"
_REFUSED = {
    torch.Tensor.register_hook: _HOOK,
    torch.Tensor.register_post_accumulate_grad_hook: _HOOK,
    torch.Tensor.retain_grad: "it calls retain_grad, and the compiled backward keeps no such gradient",
    torch.Tensor.backward: "it calls backward inside forward",
    torch.autograd.grad: "it calls torch.autograd.grad inside forward",
}
_DIFFERENTIATING = ("torch._functorch.eager_transforms", "torch.autograd.functional")


class Refused(Exception):
    """The model did something that cannot be compiled. The traceback says where."""


def is_data_dependent(error: Exception) -> bool:
    kinds = ("DataDependent", "DynamicOutput")
    return isinstance(error, GuardOnDataDependentSymNode) or type(error).__name__.startswith(kinds)


def is_kept_whole(function: type) -> bool:
    """Whether an autograd.Function is the derivative of an operator, which stays one node of the graph."""
    return function.__module__.startswith(("torch._library", "parcomp."))


def _check_flag(tensor: torch.Tensor, wanted: bool) -> None:
    """Asking an activation for a gradient, as is done for checkpointing, changes no parameter's."""
    if tensor.requires_grad != wanted and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
        raise Refused("it changes requires_grad inside forward. Set that before compile, or use detach().")
    # These ask for it to differentiate at once, and would take the lack of a gradient for one of zero.
    frames = traceback.walk_stack(inspect.currentframe())
    if any(frame.f_globals.get("__name__") in _DIFFERENTIATING for frame, _ in frames):
        raise Refused("it takes a derivative inside forward, by torch.func or torch.autograd.functional.")


def _grad_fn(tensor: torch.Tensor) -> torch.autograd.graph.Node | None:
    """Asked for a view's after a write, autograd takes the view again. That is no call of the model's."""
    if tensor.is_inference() or not tensor._version:
        return tensor.grad_fn
    with disable_proxy_modes_tracing():
        return tensor.grad_fn


class _GradFn:
    """A tensor's `grad_fn`, as the model sees it. The compiled backward has no such node."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Refused(f"it uses grad_fn.{name}, which the compiled backward lacks. Use an autograd.Function.")


def _python_random_state() -> object:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


class Watch(TorchFunctionMode):
    def __init__(self, compute: torch.dtype) -> None:
        super().__init__()
        self._compute = compute
        self._certainties = Certainties()
        self._chance = _python_random_state()
        self._marked = torch.is_grad_enabled()  # the grad mode, as the graph has it
        self._saving = saving_hook()
        self._failure: Exception | None = None
        self.outsiders: set[torch.UntypedStorage] = set()  # of real parameters: the model's own are fake
        self._move_on()

    def _move_on(self) -> None:
        """The caller puts the generator back."""
        self._seed = seed + 1 if (seed := torch.initial_seed()) in _SEEDS else _SEEDS.start
        torch.default_generator.manual_seed(self._seed)

    def check(self, values: Iterable[Any]) -> None:
        """Looks at values that the model is about to use or return, and at how it came by them."""
        if self._failure:  # The model caught it, and is on a path that it would not take by itself.
            raise self._failure
        for tensor in values:
            made_by = _grad_fn(tensor) if isinstance(tensor, torch.Tensor) else None
            # torch.export would record the inside of such a Function, and forget its backward.
            if isinstance(made_by, BackwardCFunction) and not is_kept_whole(made_by._forward_cls):
                name = made_by._forward_cls.__qualname__
                raise Refused(
                    f"it uses a result of {name}, a torch.autograd.Function that the trace did not see "
                    f"applied. Call {name}.apply by that name, inside forward."
                )
        if _python_random_state() != self._chance:
            raise Refused(
                "it draws from Python's or numpy's generator, which a graph would not repeat. Use torch.rand."
            )
        if (seed := torch.initial_seed()) not in _SEEDS:
            raise Refused("it seeds torch's generator, which a graph would not repeat. Seed before the call.")
        if seed < self._seed:
            raise Refused(
                "it rewinds torch's generator, by set_rng_state or fork_rng, which a graph would not repeat. "
                "Draw once, and use the result twice."
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            if isinstance(error, Refused) or is_data_dependent(error):
                self._failure = error
            raise

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _REFUSED:
            raise Refused(_REFUSED[func] + ".")
        if func == torch.Tensor.grad_fn.__get__:  # type: ignore[union-attr]
            return None if _grad_fn(args[0]) is None else _GradFn()
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Refused("it assigns to a tensor's .data. Use copy_ on a buffer, or compute a new tensor.")
        if func is torch.Tensor.requires_grad_ or func == torch.Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            _check_flag(args[0], (*args[1:], *kwargs.values(), True)[0])
            return args[0] if func is torch.Tensor.requires_grad_ else None
        if func is F.embedding and kwargs.get("sparse"):
            raise Refused("its embedding has sparse gradients, which cannot be sharded. Set sparse=False.")
        if getattr(func, "__name__", "") == "_vmap_increment_nesting":
            raise Refused("it uses torch.vmap. Broadcast, or fold that dimension into the batch.")
        if isinstance(kwargs.get("generator"), torch.Generator):
            raise Refused("it draws from a torch.Generator. Leave that out, or pass the draw as an argument.")
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.__bool__ and (answer := self._certainties.answer(args[0])) is not None:
            return answer
        args, kwargs = _on_cpu(func, args, kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.check(tensors)
        self._check_saving()
        real = (x for x in tensors if type(x) is torch.nn.Parameter and x.layout is torch.strided)
        self.outsiders.update(x.untyped_storage() for x in real)
        self._mark_grad_mode(func, args)
        if torch.is_inference_mode_enabled():
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        decide_signs(func, (args, kwargs))
        if len({t.dtype for t in tensors if t.is_floating_point()}) > 1 and self._compute != torch.float32:
            result = call_mixed(self._compute, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        result = with_plain_ones(result)
        self._certainties.note(func, args, tensors, result)
        if isinstance(result, torch.Tensor):
            self._move_on()
        return result

    def _check_saving(self) -> None:
        # torch's own hooks, for checkpointing and for saving on the CPU, give back what they were given.
        hook = saving_hook()
        if hook is not self._saving and not (getattr(hook, "__module__", None) or "").startswith("torch."):
            raise Refused(
                "it sets saved_tensors_hooks, which the compiled backward would never call. Use the plan's "
                "recompute and offload."
            )

    def _mark_grad_mode(self, func: Callable[..., Any], args: Any) -> None:
        """The graph knows only of the calls that set the mode, and `inference_mode` changes it without one.

        Inside that, arguments are detached. Anywhere else the graph is told what it has missed.
        """
        if getattr(func, "__name__", "") == "_set_grad_enabled":
            self._marked = args[0]
        elif self._marked != torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            self._marked = torch.is_grad_enabled()
            torch.set_grad_enabled(self._marked)


def _on_cpu(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Whatever device the model names, it is traced on the CPU and runs on the rank's."""
    if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
        args = args[0], "cpu", *args[2:]
    return args, kwargs | {"device": "cpu"} if kwargs.get("device") is not None else kwargs
