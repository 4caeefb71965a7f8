"""Makes the ranks that share a `data_rank` generate the same tokens, as their next training call needs."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.runtime.agreement import together
from parcomp.runtime.draws import default_generators
from parcomp.runtime.mesh import Mesh
from parcomp.trace.signature import PLAIN


def describe(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """The prompts and plain options. Objects are left out, since one rank alone may have a streamer."""
    named = {f"argument {i}": x for i, x in enumerate(args)} | dict(kwargs)
    return {
        name: _digest(x) if isinstance(x, torch.Tensor) else repr(x)
        for name, x in named.items()
        if x is not None and isinstance(x, (torch.Tensor, *PLAIN))
    }


def _digest(tensor: torch.Tensor) -> str:
    """Floating-point values may come from kernels that round differently each time."""
    values = b"" if tensor.is_floating_point() else tensor.cpu().numpy().tobytes()
    return f"{list(tensor.shape)} {hashlib.sha256(values).hexdigest()}"


@contextmanager
def one_call(mesh: Mesh, call: dict[str, str]) -> Iterator[None]:
    """Refuses calls that differ within a group, and has the block sample as the group's first rank does."""
    if mesh.call_group is None:
        yield
        return
    generators = default_generators(mesh.world.device)
    own = [generator.get_state() for generator in generators]
    first_call, states = _from_first(mesh, (call, own))
    with together(mesh.world, call="generate"):
        if differing := [name for name in first_call | call if first_call.get(name) != call.get(name)]:
            raise ParcompError(
                f"ranks {mesh.call_ranks[0]} and {mesh.world.rank} share a data_rank, and gave "
                f"generate different values of {differing[0]}. Choose prompts and options by "
                "model.data_rank, and not by the process's rank."
            )
    borrowed = [x for x in zip(generators, own, states, strict=True) if not torch.equal(x[1], x[2])]
    for generator, _, state in borrowed:
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state, _ in borrowed:
            generator.set_state(state)


def one_result(mesh: Mesh, result: Any) -> Any:
    """The first rank's. Others can differ through `max_time`, a stopping criterion or a kernel's rounding."""
    if mesh.call_group is None:
        return result
    tokens = result.get("sequences") if isinstance(result, Mapping) else result
    digests: list[str | None] = [None] * mesh.call_size
    dist.all_gather_object(digests, _digest(tokens) if torch.is_tensor(tokens) else None, mesh.call_group)
    differs, packed = len(set(digests)) > 1, io.BytesIO()
    with together(mesh.world, call="generate"):
        if differs and mesh.call_rank == 0:
            torch.save(result, packed)
    if not differs:
        return result
    theirs = io.BytesIO(_from_first(mesh, packed.getvalue()))
    return torch.load(theirs, mesh.world.device, weights_only=False) if mesh.call_rank else result


def _from_first(mesh: Mesh, value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, group=mesh.call_group, group_src=0)
    return box[0]
