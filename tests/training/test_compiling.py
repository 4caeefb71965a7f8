"""`compile` does no costly piece of work twice."""

from tests.models import ragged, tiny
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks
from tests.training.watching import calls_to


@on_ranks(2)
def test_a_pipeline_runs_the_program_that_it_was_balanced_by():
    example = ragged(0) | {"num_items_in_batch": 1.0}
    with calls_to("parcomp.pipeline", "derive") as derive:
        Trial(tiny(), example=example, pp=2, shard=1).check(one_batch(ragged))
    assert derive.call_count == 1
