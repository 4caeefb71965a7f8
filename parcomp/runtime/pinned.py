"""Host memory that a GPU copies to and from while it computes. On a CPU device it is ordinary memory."""

from collections.abc import Iterator

import torch

# Bytes. A power of two, since torch's pinned allocator rounds every request up to one.
BLOCK = 2**25


def blocks_for(nbytes: int) -> int:
    """How many blocks a call holds for so many offloaded bytes."""
    return -(-nbytes // BLOCK)


def pinned_bytes(nbytes: int) -> int:
    """What torch's pinned allocator takes for one tensor of so many bytes."""
    return 1 << (nbytes - 1).bit_length() if nbytes else 0


def host_empty(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch keeps pinned memory for reuse, and hands it out again only once no tensor or copy uses it."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class BlockPool:
    """Blocks of one size serve every shape, so the pool never holds more than was once needed at one time.

    Only the host stream touches them. Its own order therefore protects a block that is given back, and
    taken again, while a copy is still in flight.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.free: list[torch.Tensor] = []
        self.nbytes = 0  # free or not

    def take(self) -> torch.Tensor:
        if self.free:
            return self.free.pop()
        with torch.inference_mode(False):
            block = host_empty(BLOCK, torch.uint8, self._device)
        self.nbytes += BLOCK
        return block


class Arena:
    """The blocks of one call, filled end to end. They go back to the pool when this is closed or dropped."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._blocks: list[torch.Tensor] = []
        self._left = 0  # bytes in the last block

    def reserve(self, nbytes: int) -> Iterator[torch.Tensor]:
        """Ranges of blocks that have this many bytes between them."""
        while nbytes:
            if not self._left:
                self._blocks.append(self._pool.take())
                self._left = len(self._blocks[-1])
            part = self._blocks[-1][-self._left :][:nbytes]
            self._left -= len(part)
            nbytes -= len(part)
            yield part

    def close(self) -> None:
        blocks, self._blocks, self._left = self._blocks, [], 0
        self._pool.free.extend(blocks)

    __del__ = close
