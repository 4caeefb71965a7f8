"""This process's place in the job: its device, its rank, and the groups that it communicates in."""

import atexit
import os
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist

from parcomp.errors import PlanError
from parcomp.runtime.collectives import Group

# Groups are never destroyed before the default one, so models with equal degrees share theirs.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, tuple[Group, Group]]]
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
    """The world as replicas × shard. Neighbouring ranks share a shard group, so it stays inside a node."""

    world: World
    shard: int
    shard_group: Group
    replica_group: Group

    @property
    def shard_rank(self) -> int:
        return self.world.rank % self.shard


def join_world() -> World:
    """Joins the default process group, or starts it from torchrun's variables."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        on_gpu = torch.cuda.is_available()
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=_take_gpu() if on_gpu else None)
        atexit.register(_leave_world)
    if not dist.is_initialized():
        return World(0, 1, _take_gpu() if torch.cuda.is_available() else torch.device("cpu"), None)
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    size = dist.get_world_size()
    device = _take_gpu() if on_gpu else torch.device("cpu")
    return World(dist.get_rank(), size, device, dist.group.WORLD if size > 1 else None)


def build_mesh(world: World, shard: int) -> Mesh:
    if world.group is None or shard == world.size:
        return Mesh(world, shard, world.group, None)
    if shard == 1:
        return Mesh(world, shard, None, world.group)
    known = _subgroups.setdefault(world.group, {})
    if shard not in known:
        ranks = torch.arange(world.size).view(-1, shard)
        shard_group, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
        replica_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
        known[shard] = shard_group, replica_group
    return Mesh(world, shard, *known[shard])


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
