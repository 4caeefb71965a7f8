"""The values that each field of a plan may take on any machine, and what typed ones come to."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from typing import Any

from parcomp.errors import PlanError
from parcomp.plan import limits, spelling
from parcomp.plan.budgets import is_size_text
from parcomp.plan.cluster import Cluster


@dataclass(frozen=True)
class Values:
    """A set of values: some words, the whole numbers from `least` to `most`, and whatever passes `test`."""

    words: tuple[str, ...] = ()
    least: int | None = None
    most: int = limits.NUMBER
    test: Callable[[object], bool] | None = None
    tested: str = ""
    may_be_unset: bool = False

    def __contains__(self, value: Any) -> bool:
        if (value is None and self.may_be_unset) or (isinstance(value, str) and value in self.words):
            return True
        if self.least is not None and is_whole(value):
            return self.least <= value <= self.most
        return self.test is not None and self.test(value)

    def __str__(self) -> str:
        kinds = [repr(word) for word in self.words]
        if self.least is not None:
            kinds.append(f"a whole number from {self.least} up")
        if self.tested:
            kinds.append(self.tested)
        return " or ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_cluster(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Cluster) and value != ""


_COUNT = Values(least=1)
_COUNT_OR_AUTO = Values(("auto",), least=1)
_SIZE = Values(least=1, may_be_unset=True)
_DEGREE = Values(("auto",), least=1, most=limits.RANKS)
_BYTES = Values(least=1, test=is_size_text, tested="text such as '38GiB'", may_be_unset=True)
_SWITCH = Values(test=lambda value: isinstance(value, bool), tested="True or False")

ALLOWED = {
    "shard": _DEGREE,
    "tp": _DEGREE,
    "cp": _DEGREE,
    "ep": _DEGREE,
    "pp": Values(("auto",), least=1, most=limits.LAYERS),
    "cp_attention": Values(("auto", "heads", "gather")),
    "split": Values(
        test=lambda value: isinstance(value, Mapping),
        tested="a mapping such as {'*.mlp': 'none'}",
        may_be_unset=True,
    ),
    "batch": _SIZE,
    "seq_len": _SIZE,
    "accumulate": _COUNT,
    "global_tokens": _SIZE,
    "microbatches": Values(("auto",), least=1, most=limits.MICROBATCHES),
    "interleave": Values(least=1, most=limits.LAYERS),
    "recompute": Values(("auto", "none", "full"), least=0, most=limits.LAYERS),
    "offload": Values(("auto", "none", "activations", "optimizer", "all")),
    "offload_horizon": _COUNT,
    "keep_gathered": Values(("auto",), least=0, most=limits.LAYERS),
    "prefetch": _COUNT_OR_AUTO,
    "gradient_buffers": _COUNT_OR_AUTO,
    "memory": _BYTES,
    "host_memory": _BYTES,
    "optimizer_bytes": Values(least=0),
    "live_calls": _COUNT,
    "precision": Values(("auto", "fp32", "bf16", "fp8")),
    "reduce": Values(("fp32", "bf16")),
    "kernels": Values(("auto", "triton", "te", "torch")),
    "collectives": Values(("auto", "flat", "hierarchical")),
    "cuda_graphs": Values(("auto", "none")),
    "keep_logits": _SWITCH,
    "cluster": Values(
        test=_is_cluster, tested="the name of a preset, the path of a file or a Cluster", may_be_unset=True
    ),
    "nodes": Values(least=1, most=limits.RANKS, may_be_unset=True),
}

_FP16_NAMES = ("fp16", "float16", "half", "torch.float16")
_COUNTS_TOKENS = ("seq_len", "global_tokens")


def check_value(name: str, value: Any) -> None:
    allowed = ALLOWED[name]
    if value in allowed:
        return
    if name in ("precision", "reduce") and str(value).lower() in _FP16_NAMES:
        raise PlanError(
            f"{name}={value!r} is refused: fp16's narrow range loses small gradients unless the loss is "
            "scaled, and parcomp does not scale it. Use 'bf16', which has fp32's range, or 'fp32'."
        )
    if allowed.least is not None and is_whole(value) and value > allowed.most:
        raise PlanError(f"{name}={value} is beyond the limit. Use at most {allowed.most:,}.")
    if isinstance(value, str | float) and allowed.least is not None and re.fullmatch(r"[\d.]+", str(value)):
        raise PlanError(f"{name}={value!r} is not valid. Use {allowed}; a number has no quotes or point.")
    raise PlanError(f"{name}={value!r} is not valid. Use {allowed}.")


def meant(name: str, typed: Any, remark: Callable[[str], None]) -> Any:
    """What a file or a flag means by `typed`. That comes back as it is where it means nothing."""
    allowed = ALLOWED[name]
    if allowed is _SWITCH:
        return spelling.switch(typed)
    if name == "split" and isinstance(typed, Mapping):
        return _ways(typed)
    if _word(typed) in allowed.words:
        return _word(typed)
    if allowed.may_be_unset and spelling.word(typed) == "none":
        return None
    if allowed.least is None:
        return typed
    if allowed is _BYTES and isinstance(typed, str):
        typed = " ".join(typed.split())
    return spelling.whole(_tokens(name, typed, remark) if name in _COUNTS_TOKENS else typed)


def _ways(typed: Any) -> Any:
    return {key: _ways(x) for key, x in typed.items()} if isinstance(typed, Mapping) else _word(typed)


def _word(typed: Any) -> Any:
    return "none" if spelling.switch(typed) is False else spelling.word(typed)


def _tokens(name: str, typed: Any, remark: Callable[[str], None]) -> Any:
    """A length of 32k is 32,768."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([km])(i?)", spelling.word(str(typed)))
    if not found:
        return typed
    power = 1 + "km".index(found[2])
    binary, decimal = (Fraction(found[1]) * base**power for base in (1024, 1000))
    given, otherwise = f"{name}={typed}", f"{round(decimal):_}"
    if binary.denominator != 1:
        raise PlanError(
            f"{given} is no whole number in powers of 1024. Write it out: {round(binary):_} or {otherwise}."
        )
    if not found[3]:
        remark(f"{given} is read as {int(binary):_}. For powers of 1000, write {otherwise}.")
    return int(binary)
