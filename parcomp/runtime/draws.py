"""Randomness that can be replayed: each random operator runs under a seed of its own, which is saved."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


def mix(*parts: int | str | None) -> int:
    """A seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def draw(*salt: int | None) -> int:
    """A seed from torch's CPU generator, so `torch.manual_seed` decides it. Salt sets data ranks apart."""
    return mix(int(torch.randint(2**62, (), device="cpu")), *salt)


@dataclass
class Draws:
    """A compiled model's source of seeds. `seed` is compile's, or that of the run which it resumes."""

    seed: int | None
    data_rank: int

    def __call__(self) -> int:
        return draw(self.seed, self.data_rank)


def shared_draws(seed: int, tp_rank: int, cp_rank: int) -> Callable[..., int]:
    """Seeds that the ranks of a call agree on. They differ between tensor-parallel ranks with `own`, and
    between context-parallel ones with `share`, for a value that those split.
    """
    numbers = itertools.count()
    return lambda own=False, share=False: mix(
        seed, next(numbers), tp_rank if own else None, *[cp_rank] * share
    )


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's, and on a GPU that of the current device."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device()  # It also starts CUDA, before which there are no generators.
        generators.append(torch.cuda.default_generators[index])
    return generators


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Runs the block with the default generators seeded, and puts them back as they were."""
    generators = default_generators(device)
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
