"""The ranks that a plan is settled for: those of a running job, or those that the plan itself describes."""

import math
from dataclasses import dataclass

from parcomp.errors import PlanError
from parcomp.plan import limits
from parcomp.plan.budgets import size_in_bytes
from parcomp.plan.cluster import Cluster, cluster_of
from parcomp.plan.fields import Plan
from parcomp.plan.resolution import resolve, tp_degrees


@dataclass(frozen=True)
class Machine:
    world: int
    cluster: Cluster
    node: int | None  # ranks in a node, where that is known
    on_gpu: bool = True
    supports_bf16: bool = True
    is_real: bool = False
    supports_fp8: bool = True  # of the card at hand, whatever the cluster says

    @classmethod
    def described(cls, plan: Plan) -> "Machine":
        cluster = cluster_of(plan.cluster)
        world = (plan.nodes or 1) * cluster.gpus_per_node
        if world > limits.RANKS:
            raise PlanError(
                f"nodes={plan.nodes} of {cluster.gpus_per_node} GPUs are {world:,} ranks, and the limit is "
                f"{limits.RANKS:,}. Use at most nodes={limits.RANKS // cluster.gpus_per_node}."
            )
        return cls(world, cluster, cluster.gpus_per_node)

    @property
    def nodes(self) -> int:
        return -(-self.world // (self.node or self.world))

    @property
    def tp_degrees(self) -> tuple[int, ...]:
        return tp_degrees(self.world, self.on_gpu, self.node)

    def resolve(self, plan: Plan, layers: int | None = None, heads: int | None = None) -> Plan:
        if self.is_real and plan.nodes not in (None, self.nodes):
            raise PlanError(
                f"nodes={plan.nodes} is declared, and the job's {self.world} ranks lie on {self.nodes}. "
                f"Use nodes={self.nodes}, or leave it unset."
            )
        is_described = (self.on_gpu and not self.is_real) or plan.cluster is not None
        lacks_fp8 = not self.supports_fp8 or (is_described and not self.cluster.constants.fp8_tflops)
        if plan.precision == "fp8" and lacks_fp8:
            gpu = f"the cluster's {self.cluster.gpu}" if self.supports_fp8 else "the GPU here"
            raise PlanError(
                f"precision='fp8' needs a GPU with fp8 tensor cores, which an H100 has and an A100 has not, "
                f"and {gpu} has none. Use precision='bf16', or a cluster such as 'p5'."
            )
        return resolve(
            plan,
            world=self.world,
            on_gpu=self.on_gpu,
            node=self.node,
            layers=layers,
            heads=heads,
            supports_bf16=self.supports_bf16,
            is_real=self.is_real,
        )

    def budgets(self, plan: Plan) -> tuple[float, float]:
        """A rank's bytes on its device and on the host. CPU ranks have no limit that the plan did not set."""
        is_limited = self.on_gpu or plan.cluster is not None
        own = (self.cluster.memory_budget, self.cluster.host_memory_budget) if is_limited else (math.inf,) * 2
        device, host = (
            default if asked is None else size_in_bytes(asked)
            for asked, default in zip((plan.memory, plan.host_memory), own, strict=True)
        )
        return device, host
