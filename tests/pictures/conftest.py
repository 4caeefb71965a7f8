"""Two models, each compiled and priced once."""

import pytest
import torch

from tests.lowering import TOKENS
from tests.models import tiny
from tests.pictures.priced import Awkward, priced


@pytest.fixture(scope="package")
def llama():
    """Two layers under tensor parallelism, of which the first offloads its input."""
    return priced(tiny(), TOKENS, offloading=[1], tp=2)


@pytest.fixture(scope="package")
def awkward():
    return priced(Awkward(), {"x": torch.zeros(3, 4)}, memory=1000)
