"""What expert-parallel ranks send each other during one pass. Generated code calls it `ep`.

Each rank has tokens of its own, and an equal run of the experts. So rows that are sorted by expert are sorted
by the rank that they go to. Every row is sent, however many an expert gets.
"""

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.kernels.permute import inverse
from parcomp.runtime import collectives, waits
from parcomp.runtime.draws import mix
from parcomp.runtime.exchange import Channel
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.shards import Shards


class Experts(Channel):
    """A collective's result may be read after `wait`. `regroup` is local."""

    def __init__(self, shards: Shards) -> None:
        mesh = shards.mesh
        super().__init__(mesh.ep_group, mesh.ep_rank, mesh.ep, shards.tensor_stream)
        self._device = shards.device

    def count_rows(self, ends: Tensor) -> Tensor:
        """The traffic: rows sent and rows received, as [2, rank, expert of its holder's].

        It is on the host, which sizes each exchange by it, and so waits here for every rank's router.
        """
        counts = ends.diff(prepend=ends.new_zeros(1)).view(1, self._ranks, -1).repeat(2, 1, 1)
        with self._task(counts):
            collectives.all_to_all(counts[1], counts[0], self._group)
        self.wait(counts)
        with waits.waiting():
            traffic = counts.cpu().long()
        self._in_flight[id(traffic)] = ()
        return traffic

    def regroup(self, traffic: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `kernels.route`, for the rows that arrive: rank by rank, and each rank's sorted by expert."""
        counts = traffic[1]
        lengths = counts.t().flatten()
        # How far each run of one rank's rows for one expert lies from its place in the new order.
        shifts = counts.flatten().cumsum(0).view_as(counts).t().flatten() - lengths.cumsum(0)
        shifts, lengths = torch.stack([shifts, lengths]).to(self._device, non_blocking=True)
        rows = int(counts.sum())
        order = shifts.repeat_interleave(lengths, output_size=rows) + torch.arange(rows, device=self._device)
        ends = counts.sum(0).cumsum(0, dtype=torch.int32).to(self._device, non_blocking=True)
        return order, inverse(order), ends

    def dispatch(self, x: Tensor, traffic: Tensor) -> Tensor:
        """Sends each row to the rank that has its expert."""
        sent, received = traffic.sum(2).tolist()
        return self._exchange(x, sent, received)

    def combine(self, x: Tensor, traffic: Tensor) -> Tensor:
        """Sends each row back to where it came from."""
        received, sent = traffic.sum(2).tolist()
        return self._exchange(x, sent, received)

    def _exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        x, result = x.contiguous(), x.new_empty(sum(received), *x.shape[1:])
        with self._task(result, x):
            collectives.all_to_all_uneven(result, x, received, sent, self._group)
        return result


def check_exchanges(mesh: Mesh, exchanges: int) -> None:
    """Comes first in each call, and raises on every rank unless all have the same digest of exchanges."""
    found = torch.arange(1, -2, -2, device=mesh.world.device).mul_(mix(exchanges))
    collectives.all_reduce_max(found, mesh.world.group)
    with waits.waiting():
        highest, lowest = found.tolist()
    if highest != -lowest:
        raise ParcompError(
            f"under ep={mesh.ep} all ranks must send tokens to the same layers of experts, and take "
            "gradients back from the same ones, and their calls differ in that. Batches may differ. Give all "
            "ranks the same mode, the same no_grad, and the same inputs that require a gradient."
        )
