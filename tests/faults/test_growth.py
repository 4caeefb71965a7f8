"""A thousand steps of changing batch sizes leave nothing behind."""

import pytest

from tests.faults.growth import check_no_growth
from tests.ranks import on_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (1, {}),
        pytest.param(1, {"memory": "1GiB", "offload": "activations"}, marks=slow),
        pytest.param(2, {"shard": 2}, marks=slow),
        pytest.param(2, {"tp": 2}, marks=slow),
        pytest.param(2, {"pp": 2}, marks=slow),
    ],
    ids=str,
)
@on_ranks()
def test_memory_does_not_grow(world, plan):
    print(check_no_growth(1000, 200, **plan), flush=True)
