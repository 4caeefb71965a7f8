"""Which part of a flat buffer each rank of a shard group owns, and how the buffer is gathered and reduced.

The two go together: a rank owns what its collectives leave in place, so nothing is ever reordered. The
hierarchical route is that of MiCS (Zhang et al., 2022), without its reordering copy.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from parcomp.runtime import collectives
from parcomp.runtime.cuts import Range
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.storage import Flat, Slot, expert_shard, pipeline_stages
from parcomp.runtime.streams import SideStream


class Route:
    """One collective over the whole group, whose ranks own one range each, in order.

    A buffer is `stages` chunks, of which a rank owns the piece at `position`. Its slice is those pieces end
    to end. `gather` and `reduce` run on the current stream, or end by joining it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._position = mesh, mesh.shard_rank
        self.replicas = mesh.replica_group  # the ranks that own the same ranges
        self.streams: list[SideStream] = []

    def stages(self, size: int) -> int:
        return 1

    def ranges(self, size: int) -> list[Range]:
        """This rank's pieces of a flat buffer of so many elements."""
        shard, stages = self._mesh.shard, self.stages(size)
        piece = size // (shard * stages)
        starts = ((stage * shard + self._position) * piece for stage in range(stages))
        return [(start, start + piece) for start in starts]

    def pieces(self, whole: Tensor) -> list[Tensor]:
        return [whole[start:stop] for start, stop in self.ranges(len(whole))]

    def landing(self, whole: Tensor) -> Tensor:
        """Room for this rank's slice inside `whole`, which `reduce` may be given as `mean`.

        It begins at the first piece. Each later stage writes only over what the stages so far are done with.
        """
        (start, _), *_ = self.ranges(len(whole))
        return whole[start : start + len(whole) // self._mesh.shard]

    def gather(self, whole: Tensor, pieces: Sequence[Tensor]) -> None:
        """Fills `whole` from every rank's pieces, which may be in their places in it."""
        if self._mesh.shard_group is not None:
            collectives.all_gather(whole, pieces[0], self._mesh.shard_group)

    def reduce(self, mean: Tensor, whole: Tensor) -> None:
        """Fills `mean` with this rank's slice of the group's mean of `whole`, which is used up."""
        if self._mesh.shard_group is not None:
            collectives.reduce_scatter_mean(mean, whole, self._mesh.shard_group)


class HierarchicalRoute(Route):
    """A chunk is laid out as [place in the node][node][piece]. The ranks at one place in their nodes exchange
    that place's row over the network, and the ranks of a node exchange rows, on a stream of their own. So
    one chunk crosses the network while its neighbour moves inside the node.

    Every rank issues the same collectives in the same order, which NCCL needs of concurrent communicators.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        assert mesh.in_node_group is not None and mesh.across_nodes_group is not None
        self._inside, self._across = mesh.in_node_group, mesh.across_nodes_group
        node, self._place = divmod(mesh.shard_rank, self._inside.size())
        self._position = self._place * self._across.size() + node
        self.streams = [SideStream(mesh.world.device) for _ in range(2)]

    def stages(self, size: int) -> int:
        return pipeline_stages(size // self._mesh.shard)

    def gather(self, whole: Tensor, pieces: Sequence[Tensor]) -> None:
        stream = self.streams[0]
        for stage, ((chunk, row), piece) in enumerate(zip(self._chunks(whole), pieces, strict=True)):
            collectives.all_gather(row, piece, self._across)
            with stream.task(stage):
                collectives.all_gather(chunk, row, self._inside)
        stream.join()

    def reduce(self, mean: Tensor, whole: Tensor) -> None:
        stream, chunks = self.streams[1], self._chunks(whole)
        # All of these first: a task would wait for any collective across nodes that was issued before it.
        for stage, (chunk, row) in enumerate(chunks):
            with stream.task(stage):
                collectives.reduce_scatter_mean(row, chunk, self._inside)
        for stage, ((_, row), piece) in enumerate(zip(chunks, mean.chunk(len(chunks)), strict=True)):
            stream.wait(stage)
            collectives.reduce_scatter_mean(piece, row, self._across)

    def _chunks(self, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each chunk, and this rank's row of it."""
        chunks = torch.chunk(whole, self.stages(len(whole)))
        return [(chunk, chunk.view(self._inside.size(), -1)[self._place]) for chunk in chunks]


class ExpertRoute(Route):
    """Among the ranks of one model that hold the same experts, which may be one though `shard` is not.

    Each rank's gradient is already the sum over its `ep` group's tokens.
    """

    def __init__(self, mesh: Mesh) -> None:
        shard = expert_shard(mesh.shard, mesh.ep)
        groups = {"shard_group": mesh.expert_shard_group, "replica_group": mesh.expert_replica_group}
        super().__init__(replace(mesh, shard=shard, **groups))  # type: ignore[arg-type]
        self._position = mesh.world.rank // (mesh.tp * mesh.ep) % shard

    def gather(self, whole: Tensor, pieces: Sequence[Tensor]) -> None:
        if self._mesh.shard_group is None and pieces[0].data_ptr() != whole.data_ptr():
            whole.copy_(pieces[0])
        super().gather(whole, pieces)

    def reduce(self, mean: Tensor, whole: Tensor) -> None:
        super().reduce(mean, whole)
        torch.div(whole if self._mesh.shard_group is None else mean, self._mesh.ep, out=mean)


class Section(NamedTuple):
    """A part of a flat buffer that has one route."""

    route: Route
    whole: slice
    own: slice  # of this rank's slice

    def holds(self, slot: Slot) -> bool:
        return (slot.ep > 1) == isinstance(self.route, ExpertRoute)

    @property
    def ranges(self) -> list[Range]:
        start, stop = self.whole.start, self.whole.stop
        return [(start + low, start + high) for low, high in self.route.ranges(stop - start)]


def sections(flat: Flat, route: Route, expert_route: Route) -> list[Section]:
    """Those that have a parameter."""
    edge = flat.experts // flat.expert_shard
    both = (
        Section(expert_route, slice(0, flat.experts), slice(0, edge)),
        Section(route, slice(flat.experts, flat.size), slice(edge, None)),
    )
    return [section for section in both if any(map(section.holds, flat.slots))]


def route_of(mesh: Mesh) -> Route:
    return Route(mesh) if mesh.in_node_group is None else HierarchicalRoute(mesh)
