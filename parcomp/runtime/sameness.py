"""Checks that tensor-parallel ranks make the same call. They compute parts of one gradient, so ranks that
were given different batches would train on nonsense without a sign, or hang.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.runtime import collectives
from parcomp.runtime.draws import mix
from parcomp.runtime.mesh import Mesh

# Every rank sends as many numbers, whatever it was given. Tensors beyond these share a place.
_PLACES = 16
_MOST_SAMPLED = 2**20
# Floating-point tensors may come from kernels that round differently each time.
_SLACK = 2**-7
_EXACT = 2**48  # whole numbers that fp64 holds with room to add


class Comparison:
    """Starts comparing a description, and a fingerprint of each tensor. `finish` raises if they differ."""

    def __init__(self, mesh: Mesh, description: str, tensors: Mapping[str, Tensor], seed: int = 0) -> None:
        assert mesh.tp_group is not None
        self._mesh, self._names = mesh, list(tensors)
        self._shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
        device = mesh.world.device
        mine = torch.zeros(_PLACES + 1, 2, dtype=torch.float64, device=device)
        mine[-1, 0].fill_(mix(description, self._shapes) % _EXACT)
        mine[-1, 1].fill_(seed % _EXACT)
        for index, tensor in enumerate(tensors.values()):
            _add_fingerprint(mine[index % _PLACES], tensor.detach())
        everyone = mine.new_empty(mesh.tp, *mine.shape)
        collectives.all_gather(everyone.view(-1), mine.view(-1), mesh.tp_group)
        self._everyone = everyone.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def finish(self, remedy: str) -> int:
        """Returns the first rank's seed."""
        if self._arrived is not None:
            self._arrived.synchronize()
        first, *others = self._everyone.tolist()
        base = self._mesh.world.rank - self._mesh.tp_rank
        for rank, theirs in enumerate(others, start=base + 1):
            pairs = zip(self._names, first[:-1], theirs, strict=False)
            differing = [f"the values of {name}" for name, a, b in pairs if abs(a[0] - b[0]) > a[1]]
            if theirs[-1][0] != first[-1][0]:
                differing = [f"their shapes or the model's mode (this rank has {self._shapes})"]
            if differing:
                raise ParcompError(
                    f"ranks {base} and {rank} compute one call together (tp={self._mesh.tp}), and differ in "
                    f"{differing[0]}. {remedy}"
                )
        return int(first[-1][1])


def _add_fingerprint(into: Tensor, tensor: Tensor) -> None:
    """A weighted sum, which notices a change of order too, and by how much it may differ."""
    while tensor.numel() > _MOST_SAMPLED:
        longest = max(range(tensor.ndim), key=tensor.size)
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 2),)]
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    values = (tensor.real if tensor.is_complex() else tensor).reshape(-1).double()
    position = torch.arange(1, len(values) + 1, device=values.device)
    terms = values * (position * position * 7919 % 1021 - 510.5)
    if is_exact:
        into[0] += terms.sum()
    else:
        # An additive mask holds the lowest number there is, which would drown all the others.
        terms = terms.nan_to_num(0.0).clamp(-1e9, 1e9)
        into += torch.stack([terms.sum(), terms.norm() * _SLACK])
