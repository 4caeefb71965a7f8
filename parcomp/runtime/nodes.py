"""How many ranks a node has, and how a shard group lies over the nodes. Nothing here communicates."""

import os
from typing import NamedTuple

from parcomp.errors import PlanError
from parcomp.plan import Plan
from parcomp.plan.cluster import cluster_of


class Tiling(NamedTuple):
    """A shard group as `nodes` nodes, with `local` of its ranks in each."""

    nodes: int
    local: int

    @property
    def has_two_levels(self) -> bool:
        """Otherwise a hierarchical collective is the flat one."""
        return self.nodes > 1 and self.local > 1


def ranks_in_node() -> int | None:
    """How many ranks the launcher started on this machine, if it says."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() and int(count) > 0 else None


def node_size(plan: Plan, world: int) -> int | None:
    """Ranks in a node: the launcher's count, else that of the plan's `cluster`, else world / `nodes`.

    A plan may also divide each of the launcher's machines into several smaller nodes.
    """
    launched, declared = ranks_in_node(), None
    if plan.cluster is not None:
        declared = cluster_of(plan.cluster).gpus_per_node
    elif plan.nodes is not None and world % plan.nodes == 0:
        declared = world // plan.nodes
    return declared if launched is None or (declared and launched % declared == 0) else launched


def tiling(world: int, shard: int, tp: int, node: int | None) -> Tiling:
    """For hierarchical collectives, with `node` ranks in each node. Ranks fill the nodes in order."""
    if shard == 1:
        return Tiling(1, 1)
    if node is None:
        raise PlanError(
            "collectives='hierarchical' needs the number of ranks in a node. Start the job with torchrun, or "
            f"set the plan's cluster, or its nodes to a divisor of {world}; or use collectives='flat'."
        )
    if found := _tile(world, shard, tp, node):
        return found
    works = [n for n in range(1, world // tp + 1) if world % (n * tp) == 0 and _tile(world, n, tp, node)]
    raise PlanError(
        f"collectives='hierarchical' needs as many of a shard group's ranks in each of its nodes, and "
        f"shard={shard}{f' with tp={tp}' * (tp > 1)} does not tile nodes of {node} ranks. Use "
        f"collectives='flat', or shard={' or '.join(map(str, works))}."
    )


def _tile(world: int, shard: int, tp: int, node: int) -> Tiling | None:
    if shard == 1 or world <= node or node % (shard * tp) == 0:
        return Tiling(1, shard)
    if tp >= node:
        return Tiling(shard, 1)
    if node % tp == 0 and shard * tp % node == 0:
        return Tiling(shard * tp // node, node // tp)
    return None
