"""This process's place in the job: its device, its rank, and the groups that it communicates in."""

import atexit
import math
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from parcomp.errors import PlanError
from parcomp.plan import Plan
from parcomp.plan.resolution import settled
from parcomp.runtime.agreement import together
from parcomp.runtime.collectives import Group, all_reduce_sum
from parcomp.runtime.joining import backstop, start_group, watch
from parcomp.runtime.meeting import job_timeout
from parcomp.runtime.nodes import Tiling, node_size, tiling

CONTEXT = "parcomp_context"  # describes the groups that share a call, beyond tp
PIPELINE = "parcomp_pipeline"
EXPERTS = "parcomp_experts"  # and those in which tokens go to their experts

# Groups are never destroyed before the default one, so models with equal degrees share theirs.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, str | None], Group]]
_subgroups = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class World:
    """All ranks of the job. `group` is None where there is one."""

    rank: int
    size: int
    device: torch.device
    group: Group


@dataclass(frozen=True)
class Mesh:
    """The world as pp × replicas × shard × tp. The busiest groups are the nearest neighbours, inside a node.

    For the data it is pp × data ranks × cp × tp, whatever the shard degree.
    """

    world: World
    shard: int
    tp: int
    tp_group: Group
    shard_group: Group
    replica_group: Group
    model_group: Group  # pp × shard × tp: the ranks that hold one model between them
    # The two levels of the shard group, where its collectives are hierarchical.
    in_node_group: Group = None
    across_nodes_group: Group = None
    cp: int = 1
    cp_group: Group = None
    ep: int = 1
    ep_group: Group = None
    # As the shard and replica groups, among the ranks that hold the same experts.
    expert_shard_group: Group = None
    expert_replica_group: Group = None
    call_group: Group = None  # pp × cp × tp: the ranks with one data_rank
    pp: int = 1
    pp_group: Group = None
    # For each set of places in the pipeline that tie a unit, this rank's group among them.
    tie_groups: Mapping[tuple[int, ...], Group] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The ranks at one place in the pipeline."""
        return self.world.size // self.pp

    @property
    def pp_rank(self) -> int:
        return self.world.rank // self.width

    @property
    def tp_rank(self) -> int:
        return self.world.rank % self.tp

    @property
    def cp_rank(self) -> int:
        return self.world.rank // self.tp % self.cp

    @property
    def ep_rank(self) -> int:
        return self.world.rank // self.tp % self.ep

    @property
    def is_first_copy(self) -> bool:
        """Whether its shard group is its model group's first. There are several if `ep` needs more ranks."""
        return self.world.rank // self.tp % math.lcm(self.shard, self.ep) < self.shard

    @property
    def call_size(self) -> int:
        return self.pp * self.cp * self.tp

    @property
    def call_ranks(self) -> list[int]:
        """The ranks of the world that have this one's data_rank, in their group's order."""
        each = self.cp * self.tp
        return [p * self.width + self.data_rank * each + i for p in range(self.pp) for i in range(each)]

    @property
    def call_rank(self) -> int:
        return self.call_ranks.index(self.world.rank)

    @property
    def data_rank(self) -> int:
        return self.world.rank % self.width // (self.cp * self.tp)

    @property
    def shard_rank(self) -> int:
        return self.world.rank // self.tp % self.shard


def join_world(timeout: float | None = None) -> World:
    """Joins the default process group, or starts it from torchrun's variables. Every rank calls this."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        start_group(_take_gpu() if torch.cuda.is_available() else None, timeout)
        atexit.register(_leave_world)
    if not dist.is_initialized():
        return World(0, 1, _take_gpu() if torch.cuda.is_available() else torch.device("cpu"), None)
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    size = dist.get_world_size()
    device = _take_gpu() if on_gpu else torch.device("cpu")
    if size > 1:
        watch(device, timeout, _subgroups.get(dist.group.WORLD, {}).values())  # type: ignore[arg-type]
    return World(dist.get_rank(), size, device, dist.group.WORLD if size > 1 else None)


def build_mesh(world: World, plan: Plan, ties: Collection[tuple[int, ...]] = ()) -> Mesh:
    """`ties` are the sets of places in the pipeline that hold one unit."""
    shard, tp, cp, pp = map(settled, (plan.shard, plan.tp, plan.cp, plan.pp))

    def among(ranks: torch.Tensor, use: str | None) -> Group:
        """This rank's, of groups that are the rows."""
        size = ranks.shape[1]
        if world.group is None or size == 1 or (size == world.size and not use):
            return None if size == 1 else world.group
        known = _subgroups.setdefault(world.group, {})
        if (key := (str(ranks.tolist()), use)) not in known:
            limit = backstop(job_timeout())
            known[key], _ = dist.new_subgroups_by_enumeration(ranks.tolist(), limit, group_desc=use)
        return known[key]

    def group(size: int, stride: int, use: str | None = None) -> Group:
        """This rank's group of `size` ranks that are `stride` apart."""
        return among(torch.arange(world.size).view(-1, size, stride).transpose(1, 2).reshape(-1, size), use)

    def along_pipeline(size: int, use: str | None = None, places: Sequence[int] = range(pp)) -> Group:
        """The same `size` neighbours at each of these places."""
        ranks = torch.arange(world.size).view(pp, -1, size)[list(places)]
        return among(ranks.transpose(0, 1).flatten(1), use)

    replicas = world.size // (pp * shard * tp)
    groups = group(tp, 1), group(shard, tp), group(replicas, shard * tp), along_pipeline(shard * tp)
    # A group's collectives run one at a time, so attention's would queue behind a shard group's gathers.
    cp_group, call_group = group(cp, tp, CONTEXT), along_pipeline(cp * tp, CONTEXT if cp * pp > 1 else None)
    mesh = Mesh(world, shard, tp, *groups, cp=cp, cp_group=cp_group, call_group=call_group)
    if pp > 1:
        mesh = replace(mesh, pp=pp, pp_group=along_pipeline(1, PIPELINE))
        mesh = replace(mesh, tie_groups={x: along_pipeline(1, places=x) for x in sorted(ties)})
        # NCCL sets a group up at its first use, in which all of its ranks have to take part.
        all_reduce_sum(torch.zeros(1, device=world.device), mesh.pp_group)
    if (ep := settled(plan.ep)) > 1:
        holding = math.lcm(shard, ep) * tp
        mesh = replace(
            mesh,
            model_group=group(holding, 1),
            ep=ep,
            ep_group=group(ep, tp, EXPERTS),
            expert_shard_group=group(holding // (ep * tp), ep * tp),
            expert_replica_group=group(world.size // holding, holding),
        )
    if plan.collectives == "hierarchical" and shard > 1:
        tiles = _agreed_tiling(world, plan, shard, tp)
        if tiles.has_two_levels:
            inside, across = group(tiles.local, tp), group(tiles.nodes, tiles.local * tp)
            return replace(mesh, in_node_group=inside, across_nodes_group=across)
    return mesh


def _agreed_tiling(world: World, plan: Plan, shard: int, tp: int) -> Tiling:
    """Ranks that took nodes to differ in size would make different groups, and hang."""
    remedy = "Start as many ranks on every node, or use collectives='flat'."
    with together(world, remedy) as facts:
        node = node_size(plan, world.size)
        facts["number of ranks in a node"] = str(node)
    return tiling(world.size, shard, tp, node)


def _take_gpu() -> torch.device:
    """The GPU that the program has chosen, else the one that the launcher numbered for this process."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None and bound.type == "cuda":
        torch.cuda.set_device(bound)
        return bound
    index, count = torch.cuda.current_device(), torch.cuda.device_count()
    if index == 0 and count > 1:
        index = int(os.environ.get("LOCAL_RANK", "0"))
        if index >= count:
            raise PlanError(f"local rank {index} has no GPU: start at most {count} processes on this node")
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _leave_world() -> None:
    # A gloo process that exits with its group alive can abort. NCCL's teardown can wait for peers that are
    # still training, so a rank that exits alone would hang where it should bring the job down.
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
