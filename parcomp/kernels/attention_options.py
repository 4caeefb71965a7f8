"""What all paths of attention share: the options of one call, and the form of a path."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Triple = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Options:
    """The arguments of `attention` beyond q, k and v. A mask or window here does hide something."""

    mask: Tensor | None  # with a row for each of the batch, or one for all
    causal: bool
    window: int
    scale: float
    softcap: float
    dropout: float
    first: int | None = None  # the position of the first query, where the queries are only some of the keys'

    def reach(self, length: int) -> tuple[int, int]:
        """How many positions behind and ahead of itself a query can see, before the mask."""
        return self.window - 1 if self.window else length, 0 if self.causal else length

    @property
    def boost(self) -> float:
        """The factor on the probabilities that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def draw_state(self) -> Tensor:
        """A dropout state on the host, from the CPU's default generator. Only dropout draws one."""
        if not self.dropout:
            return torch.zeros(2, dtype=torch.int64, device="cpu")
        # Triton types an integer by its value, so a seed that fitted 32 bits would compile a second kernel.
        return torch.randint(2**32, 2**62, (2,), device="cpu")


@dataclass(frozen=True)
class Path:
    """One way to compute attention. Its `lse` and dropout state mean something to its own backward only."""

    name: str
    forward: Callable[[Tensor, Tensor, Tensor, Options], Triple]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Options], Triple]
