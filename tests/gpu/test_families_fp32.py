"""On one GPU in fp32, every family matches the unmodified model on plain, padded and packed batches."""

import pytest

from tests.models import DENSE_FAMILIES, packed, padded, ragged, tiny
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@on_ranks(1, pool="gpu_ranks")
def test_family_matches(family):
    trial = Trial(tiny(family), precision="fp32", recompute=1)
    trial.train(one_batch(ragged), one_batch(ragged, 1))
    trial.check(one_batch(packed))
    for where in ("right", "holes", "left"):
        trial.check(one_batch(padded, where=where))
