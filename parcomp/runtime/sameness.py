"""Checks that ranks with one data_rank make the same call. They compute parts of one gradient, so ranks that
were given different batches would train on nonsense without a sign, or hang.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.runtime import collectives
from parcomp.runtime.draws import mix, shared_draws
from parcomp.runtime.mesh import Mesh
from parcomp.runtime.shards import Shards
from parcomp.runtime.turns import about

# Every rank sends as many numbers, whatever it was given. Tensors beyond these share a place.
_PLACES = 16
_MOST_SAMPLED = 2**20
# Floating-point tensors may come from kernels that round differently each time.
_SLACK = 2**-7
_EXACT = 2**48  # whole numbers that fp64 holds with room to add
_UNEVEN = (
    "the collectives that their uneven parts need. Use a tp that divides the model's heads and widths, or "
    "keep the uneven module whole with the plan's split."
)
_ONE_BATCH = (
    "Give ranks with one data_rank the same batch: choose it, and seed whatever alters it, by "
    "model.data_rank and not by the process's rank."
)
ONE_LOSS = (
    "Compute the same loss from the model's outputs on ranks with one data_rank. The gradients that this "
    "backward left are wrong."
)


@dataclass(frozen=True)
class Shared:
    """What the ranks of a group compare before they run a program."""

    trace: int  # digests
    exchanges: int
    context_exchanges: int
    arguments: Mapping[int, str]  # the inputs that the caller gives, and their names
    draws: bool  # whether they need a common seed


class Comparison:
    """Starts comparing the program, and a fingerprint of each tensor. `finish` raises if they differ."""

    def __init__(self, mesh: Mesh, shared: Shared, tensors: Mapping[str, Tensor], seed: int = 0) -> None:
        assert mesh.call_group is not None
        self._mesh, self._names = mesh, list(tensors)
        self._shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
        device = mesh.world.device
        mine = torch.zeros(_PLACES + 3, 2, dtype=torch.float64, device=device)
        numbers = mix(self._shapes), shared.trace, shared.exchanges, seed, shared.context_exchanges
        for place, number in zip(mine[_PLACES:].view(-1), numbers, strict=False):
            place.fill_(number % _EXACT)  # A copy from the host would wait for the device.
        for index, tensor in enumerate(tensors.values()):
            _add_fingerprint(mine[index % _PLACES], tensor.detach())
        everyone = mine.new_empty(mesh.call_size, *mine.shape)
        collectives.all_gather(everyone.view(-1), mine.view(-1), mesh.call_group)
        self._everyone = everyone.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def finish(self, remedy: str) -> int:
        """Returns the first rank's seed."""
        if self._arrived is not None:
            self._arrived.synchronize()
        mesh, everyone = self._mesh, self._everyone.tolist()
        for rank, theirs in enumerate(everyone):
            peer, difference = 0, self._difference(everyone[0], theirs, remedy) if rank else None
            first = rank - rank % (mesh.cp * mesh.tp)  # of its stage
            if not difference and everyone[first][_PLACES + 1][0] != theirs[_PLACES + 1][0]:
                peer, difference = first, _UNEVEN
            # Only ranks with the same part of the weights exchange tokens.
            if not difference and everyone[peer := first + rank % mesh.tp][-1] != theirs[-1]:
                difference = "the tokens that they exchange. Give them the same calls."
            if difference:
                degrees = ", ".join(f"{x}={n}" for x in ("tp", "cp", "pp") if (n := getattr(mesh, x)) > 1)
                raise ParcompError(
                    f"ranks {mesh.call_ranks[peer]} and {mesh.call_ranks[rank]} compute one call together "
                    f"({degrees}), and differ in {difference}"
                )
        return int(everyone[0][_PLACES + 1][1])

    def _difference(self, one: list[list[float]], other: list[list[float]], remedy: str) -> str | None:
        shapes, trace = one[_PLACES]
        if shapes != other[_PLACES][0]:
            return f"their shapes (this rank has {self._shapes}). {remedy}"
        if trace != other[_PLACES][1]:
            return (
                "the model's mode, one of its attributes, or an argument that is no tensor. Set these alike "
                "on ranks with one model.data_rank."
            )
        pairs = zip(self._names, one[:_PLACES], other, strict=False)
        return next(
            (f"the values of {name}. {remedy}" for name, a, b in pairs if abs(a[0] - b[0]) > a[1]), None
        )


def agree(shared: Shared | None, shards: Shards, inputs: Sequence[Tensor]) -> Callable[..., int]:
    """Checks that the ranks which share this call were given the same. Returns the source of its seeds."""
    if shared is None:
        return shards.draw
    given = {name: inputs[index] for index, name in shared.arguments.items()}
    with about("the inputs' fingerprints"):
        comparison = Comparison(shards.mesh, shared, given, shards.draw() if shared.draws else 0)
    seed, mesh = comparison.finish(_ONE_BATCH), shards.mesh
    return shared_draws(mix(seed, mesh.pp_rank) if mesh.pp_rank else seed, mesh.tp_rank, mesh.cp_rank)


def compare_gradients(shared: Shared, shards: Shards, given: Mapping[int, Tensor]) -> Comparison:
    """Of those that reach a call's outputs. Finish it with `ONE_LOSS`."""
    with about("the outputs' gradients' fingerprints"):
        return Comparison(shards.mesh, shared, {f"the gradient of output {i}": x for i, x in given.items()})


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
