"""Text for the examples, and batches of it for each data rank."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor


def python_manual() -> str:
    """About half a megabyte of English that ships with Python: the topics of `help()`."""
    return "\n\n".join(topics.values())


def byte_tokens(text: str) -> Tensor:
    """One token a byte, for a vocabulary of 256."""
    return torch.tensor(list(text.encode()))


def windows(tokens: Tensor, batch: int, length: int, rank: int = 0, size: int = 1) -> Iterator[Tensor]:
    """Endless batches of random passages. Every rank draws the same global batch and keeps its own rows."""
    passages = tokens.unfold(0, length, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(passages), (size, batch), generator=generator)
        yield passages[starts[rank]]
