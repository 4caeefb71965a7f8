import pytest


@pytest.fixture
def doomed(ranks):
    """The pool, for a job that fails for good. Whatever runs next gets a new process group."""
    ranks.world = None
    yield ranks
    ranks.world = None
