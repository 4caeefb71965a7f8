"""What a case is: a model, a batch, a number of ranks, who competes with which setting, and the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.models import Config


@dataclass(frozen=True)
class Contender:
    name: str
    engine: Literal["parcomp", "fsdp2", "whole"]
    fp8: bool = False
    #: It runs only if the contender of this name fails, or is short of memory.
    reserve_for: str | None = None
    #: It is known to be behind, and runs only if asked for.
    optional: bool = False

    #: Fields of parcomp's plan, beyond those that the case fixes.
    plan: Mapping[str, Any] = field(default_factory=dict)

    # The rest is for peers.
    recompute: int | Literal["none", "full"] = "none"
    compiled: bool = False
    #: All of Liger in eager mode, and its fused loss alone beside torch.compile.
    liger: bool = False
    cuda_graph: bool = False
    #: torch.compile's `activation_memory_budget`, which recomputes operator by operator.
    activation_budget: float | None = None
    reshard: bool = True
    #: How many layers ahead FSDP2 is told to gather. With 0 it goes by its own rule.
    prefetch: int = 0
    attention: Literal["causal", "masked", "flex", "varlen"] = "causal"
    #: transformers' `experts_implementation`, for a mixture of experts.
    experts: Literal["grouped_mm", "batched_mm", "eager"] | None = None

    @property
    def is_peer(self) -> bool:
        return self.engine != "parcomp"


@dataclass(frozen=True)
class Target:
    """`subject` is to be `speed` times as fast as `against`, or else as the best peer."""

    speed: float
    subject: str = "parcomp"
    against: str | None = None
    #: Its largest peak, as a share of the leanest peer's.
    memory: float | None = None


@dataclass(frozen=True)
class Case:
    name: str
    config: Config = field(repr=False)
    batch: int
    length: int
    ranks: int
    #: Timed steps in a block.
    steps: int
    contenders: tuple[Contender, ...]
    targets: tuple[Target, ...] = ()
    budget_gib: float | None = None
    #: What parcomp may pin under a budget. A p4d node has 144 GiB for each rank.
    host_gib: int = 32
    rows: Literal["full", "padded", "packed"] = "full"
    #: Steps before a contender's first block. Later blocks have one fewer.
    warm_up: int = 4
    #: parcomp stays on the device, and has another block after every so many peers. With 0 it does not.
    interleave: int = 1
    #: The preset whose network a second wire stands in for, by holding the stream.
    network: str | None = None

    @property
    def gpus_per_node(self) -> int:
        return min(self.ranks, 8)

    def plan_fields(self) -> dict[str, Any]:
        """What the case fixes of parcomp's plan."""
        return {
            "nodes": self.ranks // self.gpus_per_node,
            "shard": self.ranks,
            "batch": self.batch,
            "seq_len": self.length,
            "precision": "bf16",
            "memory": self.budget_gib and int(self.budget_gib * 2**30),
        }

    def pinned_gib(self, contender: Contender) -> int:
        """The host memory that a contender may offload to. Pinning a GiB takes half a second."""
        may_offload = not contender.is_peer and self.budget_gib and contender.plan.get("offload") != "none"
        return self.host_gib if may_offload and contender.plan.get("recompute") != "full" else 0
