"""The hardware that a plan is priced for: a preset, a cluster file, or keywords."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from parcomp.errors import PlanError
from parcomp.plan import limits, spelling
from parcomp.plan.files import SUFFIXES, read_fields, without_version, write_fields
from parcomp.plan.hardware import GPUS, PRESETS, Constants, resembling, usual_latency_us
from parcomp.plan.names import check_names, nearest

# Of cluster files. Raise it only for a change that an older release would misread, and keep reading the old.
VERSION = 1

_GIB = 2**30
# The rest of a node's RAM is left to the system, the processes themselves and their data loaders.
_HOST_MEMORY_SHARE = 0.9
_NEEDED_OF_ANY_GPU = ("memory_gib", "gemm_tflops", "hbm_gb_per_s")


@dataclass(frozen=True, kw_only=True, repr=False)
class Cluster:
    """Identical nodes of identical GPUs. docs/cost-model.md describes every field.

    A field left as None is that of `gpu` in the node that AWS rents it in; `constants` has them filled in.
    Rates are sustained ones, each way, but for `network_gbps` and `peak_tflops`, which are the maker's.
    """

    gpu: str = "A100-80GB"
    gpus_per_node: int = 8
    network_gbps: float = 400  # of a node
    memory_gib: float | None = None  # that one rank may allocate
    peak_tflops: float | None = None  # dense bf16, for MFU alone
    gemm_tflops: float | None = None
    fp8_tflops: float | None = None  # follows gemm_tflops; 0 on a GPU that has no fp8
    fp32_tflops: float | None = None
    attention_tflops: float | None = None
    hbm_gb_per_s: float | None = None
    kernel_us: float | None = None  # that any kernel adds on the GPU
    launch_us: float | None = None  # that the host takes to issue a fused kernel
    overlap_slowdown: float | None = None  # of computation beside a collective: 0.1 is 10% longer
    nvlink_gb_per_s: float | None = None
    nvlink_latency_us: float | None = None  # of one step of a ring
    network_latency_us: float | None = None  # of one step of a ring; follows network_gbps
    host_link_gb_per_s: float | None = None
    gpus_per_host_link: int | None = None
    network_shares_host_link: bool | None = None
    host_memory_gib: float | None = None  # of a node
    host_memory_gb_per_s: float | None = None  # of a node

    def __new__(cls, /, *_: Any, **values: Any) -> Self:
        check_names(values, [field.name for field in fields(cls)], "cluster")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field.name, value))
        missing = [name for name in _NEEDED_OF_ANY_GPU if getattr(self, name) is None]
        if self.gpu not in GPUS and missing:
            raise PlanError(
                f"gpu={self.gpu!r} is not a GPU that parcomp knows; the nearest is "
                f"{nearest(self.gpu, GPUS)!r}. Use one of {', '.join(GPUS)}, or describe this one by "
                f"giving {', '.join(missing)}."
            )

    def __repr__(self) -> str:
        return f"Cluster({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    @cached_property
    def constants(self) -> Constants:
        given: dict[str, Any] = {"network_latency_us": usual_latency_us(self.network_gbps), **self.to_dict()}
        # A rate that is given was measured with today's software, which runs under either kernels.
        given |= {
            f"eager_{name}": given[name] for name in ("gemm_tflops", "attention_tflops") if name in given
        }
        usual = GPUS.get(self.gpu) or resembling(given["gemm_tflops"])
        if "gemm_tflops" in given:
            given.setdefault("fp8_tflops", usual.fp8_tflops * given["gemm_tflops"] / usual.gemm_tflops)
        return replace(usual, **{f.name: given[f.name] for f in fields(usual) if f.name in given})

    @property
    def memory_budget(self) -> int:
        """Bytes that one rank may allocate on its GPU."""
        return int(self.constants.memory_gib * _GIB)

    @property
    def host_memory_budget(self) -> int:
        """Bytes that one rank may allocate in its node's RAM."""
        return int(self.constants.host_memory_gib * _GIB * _HOST_MEMORY_SHARE / self.gpus_per_node)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as a cluster file holds them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Cluster":
        """Read a TOML, YAML or JSON file whose keys are the fields, and optionally `preset` and `version`."""
        try:
            return from_table(read_fields(path, "cluster"))
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` reads, in the format that its name ends in."""
        write_fields(path, {"version": VERSION, **self.to_dict()}, "cluster")


def cluster_of(spec: str | os.PathLike[str] | Cluster | None) -> Cluster:
    """What a plan's `cluster` field means. None is p4d."""
    if isinstance(spec, Cluster):
        return spec
    if spec is not None and names_a_file(spec):
        return Cluster.load(os.path.expanduser(spec))
    return Cluster(**_preset("p4d" if spec is None else os.fspath(spec), or_file=True))


def names_a_file(spec: str | os.PathLike[str]) -> bool:
    """By its spelling alone, so that what a plan means does not depend on the files that lie about."""
    path = Path(spec)
    return not isinstance(spec, str) or path.suffix.lower() in SUFFIXES or len(path.parts) > 1


def from_table(table: Mapping[Any, Any]) -> Cluster:
    """The cluster that a file, or a table in a plan file, describes."""
    values = without_version(table, VERSION)
    check_names(values, ["preset", *(field.name for field in fields(Cluster))], "cluster")
    if "preset" not in values and "gpu" not in values:
        raise PlanError(f"the cluster names no GPU. Set gpu ({', '.join(GPUS)}) or preset.")
    preset = _preset(values.pop("preset")) if "preset" in values else {}
    return Cluster(**{**preset, **{name: _meant(name, value) for name, value in values.items()}})


def _meant(name: str, typed: Any) -> Any:
    if name == "gpu":
        return typed
    if name == "network_shares_host_link":
        return spelling.switch(typed)
    return spelling.whole(typed) if name.startswith("gpus_per_") else spelling.real(typed)


def _preset(name: object, or_file: bool = False) -> Mapping[str, Any]:
    if isinstance(name, str) and spelling.word(name) in PRESETS:
        return PRESETS[spelling.word(name)]
    otherwise = f", or a file whose name ends in {', '.join(SUFFIXES)}" * or_file
    raise PlanError(
        f"{name!r} is not a preset cluster; the nearest is {nearest(name, PRESETS)!r}. "
        f"Use one of {', '.join(PRESETS)}{otherwise}."
    )


def _checked(name: str, value: Any) -> Any:
    """As a plain Python value: numpy's print differently, and ranks compare plans by their text."""
    number = isinstance(value, Real) and not isinstance(value, bool) and value < 1e15
    if name == "gpu":
        if isinstance(value, str) and value.strip() and value.isprintable():
            return next((known for known in GPUS if known.lower() == value.lower()), value)
        allowed = f"a name such as {', '.join(GPUS)}"
    elif name == "network_shares_host_link":
        if isinstance(value, bool):
            return value
        allowed = "True or False"
    elif name.startswith("gpus_per_"):
        if number and isinstance(value, Integral) and 1 <= int(value) <= limits.RANKS:
            return int(value)
        allowed = f"a whole number from 1 up to {limits.RANKS:,}"
    else:
        may_be_zero = name.endswith(("_us", "_slowdown")) or name == "fp8_tflops"
        if number and math.isfinite(value) and (value >= 0 if may_be_zero else value > 0):
            return int(value) if value == int(value) else float(value)
        allowed = f"a number {'from 0 up' if may_be_zero else 'above 0'}, with no quotes, comma or unit"
    raise PlanError(f"{name}={value!r} is not valid. Use {allowed}.")
