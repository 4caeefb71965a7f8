"""Makes every `torch.autograd.Function.apply` pass through the class's base, where a trace can follow it.

Up to torch 2.13 it does. From 2.14 it is written in C, and so is an alias such as `clip = Clip.apply`.
"""

import gc
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, MethodType
from typing import Any

from torch.autograd import Function

from parcomp.torch_private import are_transforms_active

_TORCHS: Any = vars(Function)["apply"]
_IS_NATIVE = not isinstance(_TORCHS, classmethod)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if are_transforms_active():  # such as vmap, which has its own way to the base
        return _TORCHS(function, *args, **kwargs)
    if function.setup_context is not Function.setup_context:
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    return super(Function, function).apply(*args, **kwargs)


APPLY_CODE: CodeType = (_apply if _IS_NATIVE else _TORCHS.__func__).__code__


@contextmanager
def applying_in_python() -> Iterator[None]:
    """An alias that cannot be replaced, as in a tuple, stays in C, and the trace refuses what it returns."""
    with ExitStack() as undo:
        if _IS_NATIVE:
            for put, alias in _aliases():
                put(MethodType(_apply, alias.__self__))
                undo.callback(put, alias)
            undo.callback(setattr, Function, "apply", vars(Function)["apply"])
            Function.apply = classmethod(_apply)  # type: ignore[method-assign,assignment]
        yield


def _subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [x for child in children for x in (child, *_subclasses(child))]


def _aliases() -> list[tuple[Callable[[Any], None], BuiltinMethodType]]:
    """Each alias of an `apply` that is not torch's or parcomp's own, and how to put another in its place."""
    functions = [x for x in _subclasses(Function) if not x.__module__.startswith(("torch.", "parcomp."))]
    methods = (x for x in gc.get_referrers(*functions) if type(x) is BuiltinMethodType) if functions else ()
    aliases = {id(x): x for x in methods if x.__name__ == "apply"}
    holders = gc.get_referrers(*aliases.values()) if aliases else []
    # A class caches what its dictionary holds, so it has to be told.
    classes = {id(gc.get_referents(vars(x))[0]): x for x in _holding_classes(holders)}
    places: list[tuple[Callable[[Any], None], Any]] = []
    for holder in holders:
        if type(holder) is CellType:
            places.append((partial(setattr, holder, "cell_contents"), holder.cell_contents))
        elif id(holder) in classes:
            places += [(partial(setattr, classes[id(holder)], name), x) for name, x in holder.items()]
        elif type(holder) in (dict, list) and holder is not aliases:
            items = holder.items() if type(holder) is dict else enumerate(holder)
            places += [(partial(operator.setitem, holder, key), x) for key, x in items if id(x) in aliases]
    return [(put, x) for put, x in places if id(x) in aliases]


def _holding_classes(holders: list[Any]) -> list[type]:
    dictionaries = [x for x in holders if type(x) is dict and "__module__" in x]
    return [x for x in gc.get_referrers(*dictionaries) if isinstance(x, type)] if dictionaries else []
