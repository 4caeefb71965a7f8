"""The plan: its fields, their defaults, and its way to and from a file."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from parcomp.errors import PlanError
from parcomp.plan.cluster import Cluster, from_table, names_a_file
from parcomp.plan.files import read_fields, without_version, write_fields
from parcomp.plan.names import check_names
from parcomp.plan.pins import Pins
from parcomp.plan.sagemaker import translate
from parcomp.plan.values import ALLOWED, check_value, is_whole, meant

# Of plan files. Raise it only for a change that an older release would misread, and keep reading the old.
VERSION = 1

# The degrees that split a model's computation. Reports name the last three only where a plan has them.
AXES = ("tp", "cp", "ep", "pp")
RARE_AXES = AXES[1:]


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
        check_names(values, ALLOWED, "plan")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if is_whole(value):
                # numpy's integers print differently, and ranks compare plans by their text.
                value = int(value)
                object.__setattr__(self, field.name, value)
            elif field.name == "split" and isinstance(value, Mapping):
                object.__setattr__(self, field.name, Pins(value))
            elif field.name == "cluster" and isinstance(value, Mapping):
                value = from_table(value)
                object.__setattr__(self, field.name, value)
            check_value(field.name, value)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Read a plan from a TOML, YAML or JSON file whose top-level keys are the fields, or from a mapping.

        Keys and values are read as people type them, such as `seq-len: "4096"`. It may hold a configuration
        of SageMaker's SMP v2. A warning then says what became of each key.
        """
        if isinstance(path, Mapping):
            return cls._of(path, Path.cwd(), "the mapping")
        if not isinstance(path, str | os.PathLike):
            raise PlanError(f"Plan.load takes the path of a file, or a mapping, not {path!r}.")
        try:
            return cls._of(read_fields(path), Path(path).absolute().parent, os.fspath(path))
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def _of(cls, given: Mapping[str, Any], folder: Path, source: str) -> Self:
        typed, account = translate(without_version(given, VERSION))
        check_names(typed, ALLOWED, "plan")
        heading = f"{source} is read as a configuration of SageMaker's SMP v2:"
        remarks = ["\n  ".join((heading, *account))] if account else []
        values = {name: meant(name, value, remarks.append) for name, value in typed.items()}
        if isinstance(cluster := values.get("cluster"), str) and names_a_file(cluster):
            values["cluster"] = os.fspath(folder / os.path.expanduser(cluster))
        plan = cls(**values)
        for remark in remarks if os.environ.get("RANK", "0") == "0" else ():  # once in a job
            warnings.warn(remark, stacklevel=3)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` reads, in the format that its name ends in. Defaults are left out."""
        values, defaults = self.to_dict(), Plan().to_dict()
        values = {name: x for name, x in values.items() if x != defaults[name]}
        if isinstance(self.cluster, str | os.PathLike) and names_a_file(self.cluster):
            cluster, folder = Path(os.path.expanduser(self.cluster)).absolute(), Path(path).absolute().parent
            beside = cluster.is_relative_to(folder)
            values["cluster"] = os.fspath(cluster.relative_to(folder) if beside else cluster)
        write_fields(path, {"version": VERSION, **values})

    def to_dict(self) -> dict[str, Any]:
        """Every field, as JSON holds it. `Plan(**plan.to_dict())` is the same plan."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Cluster):
        return value.to_dict()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return dict(value) if isinstance(value, Mapping) else value
