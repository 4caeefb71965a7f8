"""The plan: its fields, their defaults, and the values that each may take on any machine."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

from parcomp.errors import PlanError
from parcomp.plan.budgets import is_size_text
from parcomp.plan.cluster import Cluster, from_table, names_a_file
from parcomp.plan.files import read_fields, write_fields
from parcomp.plan.names import check_names
from parcomp.plan.pins import Pins
from parcomp.plan.sagemaker import translate


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to train a model across ranks. docs/plan.md describes every field."""

    shard: int | Literal["auto"] = "auto"
    tp: int | Literal["auto"] = 1
    cp: int | Literal["auto"] = 1
    ep: int | Literal["auto"] = 1
    pp: int | Literal["auto"] = 1
    cp_attention: Literal["auto", "heads", "gather"] = "auto"
    split: Mapping[str, Literal["none", "column", "row"]] | None = None
    batch: int | None = None
    seq_len: int | None = None
    accumulate: int = 1
    global_tokens: int | None = None
    microbatches: int | Literal["auto"] = "auto"
    interleave: int = 1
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
    cuda_graphs: Literal["auto", "none"] = "auto"
    keep_logits: bool = False
    cluster: str | os.PathLike[str] | Cluster | None = None
    nodes: int | None = None

    def __new__(cls, /, *_: Any, **values: Any) -> Self:
        # The generated __init__ would answer a misspelt field with a bare TypeError.
        check_names(values, _ALLOWED, "plan")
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
            elif field.name == "cluster" and isinstance(value, Mapping):
                value = from_table(value)
                object.__setattr__(self, field.name, value)
            if value is not None or field.default is not None:
                _check_value(field.name, value)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Read a plan from a TOML, YAML or JSON file whose top-level keys are the fields, or from a mapping.

        It may hold a configuration of SageMaker's SMP v2. A warning then says what became of each key.
        """
        if isinstance(path, Mapping):
            return cls._of(path, Path.cwd(), "the mapping")
        try:
            return cls._of(read_fields(path), Path(path).absolute().parent, os.fspath(path))
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def _of(cls, given: Mapping[str, Any], folder: Path, source: str) -> Self:
        values, account = translate(given)
        check_names(values, _ALLOWED, "plan")
        if isinstance(cluster := values.get("cluster"), str) and names_a_file(cluster):
            values["cluster"] = os.fspath(folder / os.path.expanduser(cluster))
        plan = cls(**values)
        if account and os.environ.get("RANK", "0") == "0":  # once in a job
            heading = f"{source} is read as a configuration of SageMaker's SMP v2:"
            warnings.warn("\n  ".join((heading, *account)), stacklevel=3)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` reads, in the format that its name ends in. Defaults are left out."""
        values, defaults = self.to_dict(), Plan().to_dict()
        # A file that sets no field is refused.
        values = {name: x for name, x in values.items() if x != defaults[name]} or {"shard": self.shard}
        if isinstance(self.cluster, str | os.PathLike) and names_a_file(self.cluster):
            cluster, folder = Path(os.path.expanduser(self.cluster)).absolute(), Path(path).absolute().parent
            beside = cluster.is_relative_to(folder)
            values["cluster"] = os.fspath(cluster.relative_to(folder) if beside else cluster)
        write_fields(path, values)

    def to_dict(self) -> dict[str, Any]:
        """Every field, as JSON holds it. `Plan(**plan.to_dict())` is the same plan."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Cluster):
        return value.to_dict()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return dict(value) if isinstance(value, Mapping) else value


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


def _is_cluster(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Cluster) and value != ""


_COUNT = _Values(least=1)
_DEGREE = _Values(("auto",), least=1)
_BYTES = _Values(test=is_size_text, least=1, tested="text such as '38GiB'")

_ALLOWED = {
    "shard": _DEGREE,
    "tp": _DEGREE,
    "cp": _DEGREE,
    "ep": _DEGREE,
    "pp": _DEGREE,
    "cp_attention": _Values(("auto", "heads", "gather")),
    "split": _Values(
        test=lambda value: isinstance(value, Mapping), tested="a mapping such as {'*.mlp': 'none'}"
    ),
    "batch": _COUNT,
    "seq_len": _COUNT,
    "accumulate": _COUNT,
    "global_tokens": _COUNT,
    "microbatches": _DEGREE,
    "interleave": _COUNT,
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
    "cuda_graphs": _Values(("auto", "none")),
    "keep_logits": _Values(test=lambda value: isinstance(value, bool), tested="True or False"),
    "cluster": _Values(test=_is_cluster, tested="the name of a preset, the path of a file or a Cluster"),
    "nodes": _COUNT,
}

_FP16_NAMES = ("fp16", "float16", "half", "torch.float16")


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
