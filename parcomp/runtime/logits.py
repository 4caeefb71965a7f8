"""What stands in an output for logits that the fused loss never built."""

from typing import Any, NoReturn

from parcomp.errors import ParcompError


class LogitsNotKept(ParcompError, AttributeError):
    """Also an AttributeError, so that code which only probes an output with hasattr passes over it."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise LogitsNotKept(
        "a training call with labels does not build the logits. Compile with Plan(keep_logits=True), or call "
        "the model without labels, in eval mode or under no_grad."
    )


class UnbuiltLogits:
    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __array__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __torch_function__: Any = classmethod(_refuse)

    def __repr__(self) -> str:
        return "<logits not built: see Plan.keep_logits>"
