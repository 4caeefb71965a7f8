"""A thousand steps of changing batch sizes leave nothing behind."""

import contextlib
from unittest import mock

import pytest
import torch

import parcomp
from parcomp.cost import allocations, operators
from parcomp.placement import options
from tests.faults.growth import check_no_growth, held
from tests.faults.small import Small, batch
from tests.ranks import on_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (1, {}),
        pytest.param(2, {"shard": 2}, marks=slow),
        pytest.param(2, {"tp": 2}, marks=slow),
        pytest.param(2, {"pp": 2}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.timeout(1500)
def test_memory_does_not_grow(ranks, monkeypatch, world, plan):
    monkeypatch.setattr(ranks, "timeout", 1400)  # On a busy machine, each collective waits for a core.
    ranks.run(world, check_no_growth, 1000, 100, **plan)


@slow
@on_ranks(1)
def test_planning_for_ever_new_sizes_fills_only_caches_of_a_fixed_size():
    """A call that must offload is planned for its own sizes, which are otherwise never forgotten."""
    model = parcomp.compile(Small(), parcomp.Plan(memory="1GiB", offload="activations"), example=batch(0))

    def blocks_after(rows):
        for length in range(4, 16):
            model(*batch(0, rows, length)).backward()
        return held(torch.device("cpu")).blocks

    with contextlib.ExitStack() as stack:
        for module in (allocations, operators, options):
            stack.enter_context(mock.patch.object(module, "_MOST_REMEMBERED", 4))
        counts = [blocks_after(rows) for rows in (2, 3, 4, 5)]
    # The choice itself is kept, for the last 1,024 sizes. What led to it is over 1,000 blocks a size.
    assert (counts[-1] - counts[1]) / 24 < 200, counts
