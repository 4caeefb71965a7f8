"""Refuses a forward that asks a tensor for a Python attribute, which its stand-in in the trace lacks.

Otherwise `getattr(weight, "gain", 1)` would take its default.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from parcomp.torch_private import FakeTensor
from parcomp.trace.watch import Refused


@contextmanager
def refusing_marks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Private ones are libraries' bookkeeping, which torch's tracer asks for too."""
    marks = {name for x in tensors if not isinstance(x, FakeTensor) for name in vars(x) if name[0] != "_"}

    def missing(tensor: Tensor, name: str) -> Any:
        if name in marks:
            raise Refused(
                f"it reads {name!r}, an attribute that was put on a tensor, which a graph cannot follow. "
                "Keep it on the module, or pass it as an argument."
            )
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    FakeTensor.__getattr__ = missing  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del FakeTensor.__getattr__  # type: ignore[attr-defined]
