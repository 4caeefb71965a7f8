"""The pools of ranks that tests share, and the skipping of slow tests and of those that need a GPU."""

import os
from pathlib import Path

import pytest
import torch

from tests.beyond_ci import BEYOND_CI
from tests.ranks import Ranks

GPU_TESTS = Path(__file__).parent / "gpu"

# Ranks and commands inherit this. tests/cache gives each of its tests a folder.
os.environ["PARCOMP_CACHE_DIR"] = "off"


def pytest_addoption(parser):
    parser.addoption("--dry-run-gpu", action="store_true", help="run the bodies of tests/gpu on gloo ranks")
    parser.addoption("--slow", action="store_true", help="also run the tests that CI has no time for")
    parser.addoption("--write-docs", action="store_true", help="rewrite the table in docs/models.md")


@pytest.fixture(scope="session")
def ranks():
    """Real gloo ranks that see no GPU: `ranks.run(world, fn, *args, **kwargs)` gives each rank's result."""
    with Ranks("gloo") as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks(request):
    """The same for real NCCL ranks, all on the first card."""
    with Ranks("gloo" if request.config.getoption("--dry-run-gpu") else "nccl", timeout=150) as pool:
        yield pool


def pytest_collection_modifyitems(config, items):
    for item in items:
        is_slow = item.get_closest_marker("slow") or item.nodeid.startswith(BEYOND_CI)
        if is_slow and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        dry_run = config.getoption("--dry-run-gpu") and item.path.is_relative_to(GPU_TESTS)
        if item.get_closest_marker("gpu") and not (dry_run or torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
