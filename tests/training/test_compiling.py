"""`compile` does no costly piece of work twice."""

import pytest

from tests.models import ragged, tiny
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks
from tests.training.watching import calls_to


@pytest.mark.parametrize("plan", [{}, {"offload": "activations", "recompute": "full"}], ids=str)
@on_ranks(2)
def test_a_pipeline_runs_the_program_that_it_was_balanced_by(plan):
    with calls_to("parcomp.pipeline", "derive") as derive:
        trial = Trial(tiny(), example=ragged(0), pp=2, **plan)
        trial.check(one_batch(ragged))
    assert derive.call_count == 1
