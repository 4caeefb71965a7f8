"""Makes ranks fail together during set-up, where one failing alone would leave the others waiting."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from parcomp.errors import CheckpointError, ParcompError, PlanError
from parcomp.runtime import collectives
from parcomp.runtime.turns import turn

if TYPE_CHECKING:
    from parcomp.runtime.mesh import World

_FAILURE = "failure"
_KINDS = {kind.__name__: kind for kind in (PlanError, CheckpointError)}
_SAME_ARGUMENTS = "Give every rank the same model, plan and example."


@contextmanager
def together(world: World, remedy: str = _SAME_ARGUMENTS, call: str = "compile") -> Iterator[dict[str, str]]:
    """Runs a block, then compares a hash of the facts that it put in the dictionary.

    If the block raised on any rank, or any fact differs between ranks, every rank raises. So where the block
    raises, it must leave no other rank waiting in a collective.
    """
    facts: dict[str, str] = {}
    try:
        yield facts
    except Exception as error:
        _exchange(world, call, {_FAILURE: f"{type(error).__name__}: {error}"})
        raise
    everyone = _exchange(world, call, facts)
    for rank, theirs in enumerate(everyone):
        if _FAILURE in theirs:
            kind = _KINDS.get(theirs[_FAILURE].partition(":")[0], ParcompError)
            raise kind(f"{call} failed on rank {rank} with {theirs[_FAILURE]}")
    for rank, theirs in enumerate(everyone):
        for topic, text in everyone[0].items():
            if theirs.get(topic) != text:
                first, other = _first_difference(text, theirs.get(topic, ""))
                raise PlanError(
                    f"ranks 0 and {rank} disagree about the {topic}: {first} against {other}. {remedy}"
                )


def _exchange(world: World, call: str, facts: dict[str, str]) -> list[dict[str, str]]:
    """Every rank's facts, or nothing where their hashes are all equal."""
    if world.group is None:
        return []
    digest = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])
    with turn(call):
        extremes = torch.tensor([digest, -digest], device=world.device)
        collectives.all_reduce_max(extremes, world.group)
        if extremes.sum().item() == 0:
            return []
        everyone: list[dict[str, str]] = [{}] * world.size
        dist.all_gather_object(everyone, facts)
    return everyone


def _first_difference(one: str, other: str) -> tuple[str, str]:
    pairs = zip([*one.splitlines(), "nothing"], [*other.splitlines(), "nothing"], strict=False)
    return next((a, b) for a, b in pairs if a != b)
