"""The plan: its fields, their defaults, and the values that each may take on any machine."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, Self

from parcomp.errors import PlanError
from parcomp.plan.files import read_fields
from parcomp.plan.pins import Pins


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to train a model across ranks. docs/plan.md describes every field."""

    shard: int | Literal["auto"] = "auto"
    tp: int | Literal["auto"] = 1
    cp: int | Literal["auto"] = 1
    ep: int | Literal["auto"] = 1
    pp: int | Literal["auto"] = 1
    split: Mapping[str, Literal["none", "column", "row"]] | None = None
    batch: int | None = None
    seq_len: int | None = None
    accumulate: int = 1
    global_tokens: int | None = None
    microbatches: int | Literal["auto"] = "auto"
    recompute: int | Literal["auto", "none", "full"] = "auto"
    offload: Literal["auto", "none", "activations", "optimizer", "all"] = "auto"
    offload_horizon: int = 2
    keep_gathered: int | Literal["auto"] = "auto"
    prefetch: int | Literal["auto"] = "auto"
    gradient_buffers: int | Literal["auto"] = "auto"
    memory: int | str | None = None
    host_memory: int | str | None = None
    optimizer_bytes: int = 8
    live_calls: int = 1
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    reduce: Literal["fp32", "bf16"] = "fp32"
    kernels: Literal["auto", "triton", "te", "torch"] = "auto"
    collectives: Literal["auto", "flat", "hierarchical"] = "auto"
    keep_logits: bool = False
    cluster: str | os.PathLike[str] | None = None
    nodes: int | None = None

    def __new__(cls, /, *_: Any, **values: Any) -> Self:
        # The generated __init__ would answer a misspelt field with a bare TypeError.
        _check_names(values)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if _is_whole(value):
                # numpy's integers print differently, and ranks compare plans by their text.
                value = int(value)
                object.__setattr__(self, field.name, value)
            elif field.name == "split" and isinstance(value, Mapping):
                object.__setattr__(self, field.name, Pins(value))
            if value is not None or field.default is not None:
                _check_value(field.name, value)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a plan from a TOML, YAML or JSON file whose top-level keys are the fields."""
        try:
            values = read_fields(path)
            _check_names(values)
            return cls(**values)
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}") from None


@dataclass(frozen=True)
class _Values:
    """A set of values: some words, the whole numbers from `least` up, and whatever passes `test`."""

    words: tuple[str, ...] = ()
    least: int | None = None
    test: Callable[[object], bool] | None = None
    tested: str = ""

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, str) and value in self.words:
            return True
        if self.least is not None and _is_whole(value):
            return value >= self.least
        return self.test is not None and self.test(value)

    def __str__(self) -> str:
        kinds = [repr(word) for word in self.words]
        if self.least is not None:
            kinds.append(f"a whole number from {self.least} up")
        if self.tested:
            kinds.append(self.tested)
        return " or ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_size_text(value: object) -> bool:
    match = isinstance(value, str) and re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:[KMGT]i?)?B", value, re.IGNORECASE)
    return bool(match and float(match[1]) > 0)


def _is_name_or_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


_COUNT = _Values(least=1)
_DEGREE = _Values(("auto",), least=1)
_BYTES = _Values(test=_is_size_text, least=1, tested="text such as '38GiB'")

_ALLOWED = {
    "shard": _DEGREE,
    "tp": _DEGREE,
    "cp": _DEGREE,
    "ep": _DEGREE,
    "pp": _DEGREE,
    "split": _Values(
        test=lambda value: isinstance(value, Mapping), tested="a mapping such as {'*.mlp': 'none'}"
    ),
    "batch": _COUNT,
    "seq_len": _COUNT,
    "accumulate": _COUNT,
    "global_tokens": _COUNT,
    "microbatches": _DEGREE,
    "recompute": _Values(("auto", "none", "full"), least=0),
    "offload": _Values(("auto", "none", "activations", "optimizer", "all")),
    "offload_horizon": _COUNT,
    "keep_gathered": _Values(("auto",), least=0),
    "prefetch": _DEGREE,
    "gradient_buffers": _DEGREE,
    "memory": _BYTES,
    "host_memory": _BYTES,
    "optimizer_bytes": _Values(least=0),
    "live_calls": _COUNT,
    "precision": _Values(("auto", "fp32", "bf16", "fp8")),
    "reduce": _Values(("fp32", "bf16")),
    "kernels": _Values(("auto", "triton", "te", "torch")),
    "collectives": _Values(("auto", "flat", "hierarchical")),
    "keep_logits": _Values(test=lambda value: isinstance(value, bool), tested="True or False"),
    "cluster": _Values(test=_is_name_or_path, tested="the name of a preset or the path of a file"),
    "nodes": _COUNT,
}

_FP16_NAMES = ("fp16", "float16", "half", "torch.float16")


def _check_names(names: Iterable[object]) -> None:
    for name in names:
        if name not in _ALLOWED:
            (nearest,) = difflib.get_close_matches(str(name).lower(), _ALLOWED, n=1, cutoff=0)
            raise PlanError(
                f"{name!r} is not a plan field; the nearest is {nearest!r}. "
                f"The fields are {', '.join(_ALLOWED)}."
            )


def _check_value(name: str, value: object) -> None:
    allowed = _ALLOWED[name]
    if value in allowed:
        return
    if name in ("precision", "reduce") and str(value).lower() in _FP16_NAMES:
        raise PlanError(
            f"{name}={value!r} is refused: fp16's narrow range loses small gradients unless the loss is "
            "scaled, and parcomp does not scale it. Use 'bf16', which has fp32's range, or 'fp32'."
        )
    if isinstance(value, str | float) and allowed.least is not None and re.fullmatch(r"[\d.]+", str(value)):
        raise PlanError(f"{name}={value!r} is not valid. Use {allowed}; a number has no quotes or point.")
    raise PlanError(f"{name}={value!r} is not valid. Use {allowed}.")
