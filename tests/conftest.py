"""The pools of ranks that tests share, and the skipping of GPU tests where there is no GPU."""

import pytest
import torch

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Real gloo ranks that see no GPU: `ranks.run(world, fn, *args, **kwargs)` gives each rank's result."""
    with Ranks("gloo") as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    """The same for real NCCL ranks, all on the first card."""
    with Ranks("nccl", timeout=120) as pool:
        yield pool


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
