"""Random models under random plans match one process, or are refused on every rank.

CI runs the same few cases each time. The long form draws new ones, and prints its seed and its counts:

    PARCOMP_DRAWS=40 pytest tests/differential --slow -s -k long_form

`PARCOMP_DRAWS` is the number for each layout, and `PARCOMP_DRAW_SEED` repeats a run.
"""

import itertools
import os
import random

import pytest

from tests.differential.campaign import check_all
from tests.differential.cases import LAYOUTS, drawn
from tests.differential.parts.registry import FAMILIES

DRAWS = int(os.environ.get("PARCOMP_DRAWS", "24"))
# Each is a layout, and a family that all of the model's layers have a part of.
IN_CI = [
    ("shard", "buffers"),
    ("replicas", "weights"),
    ("tp", "dropout"),
    ("cp", "tokens"),
    ("cp", "dropout"),
    ("pp", "weights"),
    ("pp", "rows"),
    ("ep", "attention"),
]


def test_seeded_cases_match_or_are_refused(ranks):
    check_all(ranks, [next(drawn(layout, 0, family)) for layout, family in IN_CI])


@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_long_form(ranks, layout):
    seed = int(os.environ.get("PARCOMP_DRAW_SEED", random.SystemRandom().randrange(10**6)))
    print(f"\nPARCOMP_DRAW_SEED={seed}")
    families = random.Random(seed).sample(list(FAMILIES), len(FAMILIES))
    streams = itertools.cycle([drawn(layout, seed, family) for family in families])
    print(dict(check_all(ranks, map(next, itertools.islice(streams, DRAWS)), shrinking=True)))
