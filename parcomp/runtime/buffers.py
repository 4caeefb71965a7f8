"""The device buffers that units take turns on. Their sizes follow from the storage and a resolved plan alone,
so the memory model counts what the runtime allocates.
"""

from dataclasses import dataclass

import torch

from parcomp.plan import Plan
from parcomp.runtime.storage import Flat, Storage, Unit

MASTER_DTYPE = torch.float32
# Under fp8, all but the operands of some GEMMs is in bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
# Elements. A copy of this many takes a hundred times as long as its launch.
LARGEST_STAGING = 2**23


@dataclass(frozen=True)
class Buffers:
    """`count` flat tensors of `size` elements each."""

    count: int
    size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.count * self.size * self.dtype.itemsize

    def allocate(self, device: torch.device) -> list[torch.Tensor]:
        return [torch.empty(self.size, dtype=self.dtype, device=device) for _ in range(self.count)]


def masters_on_host(plan: Plan) -> bool:
    return plan.offload in ("optimizer", "all")


def gathered_sizes(unit: Unit, plan: Plan) -> tuple[int, int]:
    """Elements of the compute dtype that gathering a unit's trained and frozen weights needs: none for those
    that are whole, on the device and in that dtype as they are.
    """

    def size(flat: Flat, is_ready: bool) -> int:
        if flat.vectors_at is not None:
            return flat.size // 2
        return 0 if is_ready and plan.shard == 1 else flat.size

    ready = DTYPES[plan.precision] == MASTER_DTYPE and not masters_on_host(plan)
    return size(unit.trained, ready), size(unit.frozen, True)


def layers_in_turn(storage: Storage, plan: Plan) -> list[int]:
    """The layers that share the weight buffers. The others stay gathered, in memory of their own."""
    if plan.keep_gathered == "auto":  # A pipeline's, until the model's layers are counted.
        return []
    return storage.layers[: max(0, len(storage.layers) - plan.keep_gathered)]


def weight_buffers(storage: Storage, plan: Plan) -> Buffers:
    assert isinstance(plan.prefetch, int)
    sizes = [sum(gathered_sizes(storage.units[unit], plan)) for unit in layers_in_turn(storage, plan)]
    return Buffers(min(plan.prefetch + 1, len(sizes)), max(sizes, default=0), DTYPES[plan.precision])


def gradient_buffers(storage: Storage, plan: Plan) -> Buffers:
    """There are none without sharding or in a pipeline, where each gradient gets memory of its own."""
    assert isinstance(plan.gradient_buffers, int)
    are_shared = plan.shard != 1 and plan.pp == 1
    sizes = [u.trained.size for u in storage.units if u.is_layer and u.trained.size and are_shared]
    return Buffers(min(plan.gradient_buffers, len(sizes)), max(sizes, default=0), DTYPES[plan.reduce])


def staging_buffers(storage: Storage, plan: Plan) -> Buffers:
    """One for the gather stream and one for the reduce stream. They are all the device memory that masters
    and gradients on the host need.
    """
    assert isinstance(plan.shard, int)
    widest = max((unit.trained.own(plan.shard) for unit in storage.units), default=0)
    return Buffers(2 if masters_on_host(plan) else 0, min(widest, LARGEST_STAGING), MASTER_DTYPE)
