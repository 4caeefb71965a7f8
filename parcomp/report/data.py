"""A report, as plain data. docs/cli.md describes every field.

Times are predicted seconds, and sizes are one rank's bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from parcomp.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """Memory that is neither state nor kept for backward."""

    name: str
    bytes: int  # of one
    count: int


@dataclass(frozen=True, kw_only=True)
class Collective:
    """Equal collectives, or equal copies to or from the host."""

    # "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send", "offload" or "reload"
    operation: str
    group: str  # "shard", "replicas", "tp", "cp", "ep", "expert shard", "expert replicas", "pp" or "host"
    phase: str  # "forward" or "backward"
    subject: str
    count: int  # in a step
    bytes: int  # of the whole buffer
    ranks: int
    nodes: int
    crosses_nodes: bool
    each_s: float  # with its links to itself
    exposed_s: float  # of all of them in a step


@dataclass(frozen=True, kw_only=True)
class Weight:
    """How one parameter is split."""

    name: str
    shape: tuple[int, ...]
    trained: bool
    tp_dim: int | None  # None where every tensor-parallel rank has all of it
    tp_shape: tuple[int, ...]  # of the first tensor-parallel rank's part
    ep: int = 1  # ranks that deal out its first dimension, which counts experts
    shard: int  # ranks over which that part's flat buffer is sliced
    replicas: int
    precision: str  # in which calls multiply by it: "fp32", "bf16" or "fp8"
    gathered_in: str  # the same, unless it is cast to fp8 only after its gather
    reason: str | None  # why a matrix is not in fp8, under a plan that asks for that


@dataclass(frozen=True, kw_only=True)
class Activation:
    """A value of forward's that backward needs."""

    name: str  # as in generated code
    module: str
    bytes: int  # 0 for a view
    shared: bool  # whether other steps hold the same memory
    placement: str  # "keep", "recompute" or "offload"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One variant of a layer, or a stretch outside the layers."""

    name: str  # generated code has NAME_forward and NAME_backward
    count: int
    layers: tuple[str, ...]
    activations: tuple[Activation, ...]


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A change to the plan that has been priced, and fits."""

    change: Mapping[str, Any]
    peak_bytes: int
    step_s: float
    tokens_per_s_per_gpu: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `parcomp.explain` predicts of one training step. `str` gives the text of `parcomp explain`."""

    architecture: str
    parameters: int
    trained_parameters: int
    plan: Plan  # resolved
    gpu: str
    gpus: int
    nodes: int
    inputs: Mapping[str, tuple[int, ...]]  # the shapes of the call that was priced

    fits: bool
    peak_bytes: int
    budget_bytes: int
    peak_at: str
    memory: Mapping[str, int]  # by category, at the peak
    host_peak_bytes: int
    host_budget_bytes: int
    host_memory: Mapping[str, int]
    buffers: tuple[Buffer, ...]  # the largest first

    step_s: float
    # These six make up a step.
    compute_s: float
    exposed_comm_s: float
    slowdown_s: float
    launch_s: float
    bubble_s: float = 0.0
    optimizer_s: float
    cuda_graph_layers: int
    tokens_per_step: int  # of the whole job
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    mfu: float

    collectives: tuple[Collective, ...]
    segments: tuple[Segment, ...]
    weights: tuple[Weight, ...]
    tensor_parallelism: tuple[str, ...]
    context_parallelism: tuple[str, ...] = ()
    expert_parallelism: tuple[str, ...] = ()
    pipeline_parallelism: tuple[str, ...] = ()
    advice: tuple[Suggestion, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found: dict[str, Any] = _plain(self)
        return found

    def __str__(self) -> str:
        from parcomp.report.text import report_text

        return report_text(self)

    def __repr__(self) -> str:
        shown = ("fits", "peak_bytes", "step_s", "tokens_per_s_per_gpu")
        return f"Report({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)}, ...)"


def _plain(value: Any) -> Any:
    if isinstance(value, Plan):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_plain(x) for x in value]
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    return {f.name: _plain(getattr(value, f.name)) for f in fields(value)} if is_dataclass(value) else value
