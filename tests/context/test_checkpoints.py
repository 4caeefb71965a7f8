"""A run moves between plans with and without context parallelism."""

import pytest

from tests.checkpoint import runs
from tests.checkpoint.test_resharding import check_dropout_resumes
from tests.context.test_language_models import slow
from tests.ranks import on_ranks


@pytest.mark.parametrize(
    ("world", "plan"), [(2, {"cp": 2}), pytest.param(4, {"cp": 2, "tp": 2}, marks=slow)], ids=str
)
@on_ranks()
def test_a_checkpoint_moves_to_a_plan_without_cp_and_back(tmp_path, world, plan):
    runs.check_moves_to_plain_shards_and_back(tmp_path, plan, layers=1)


@slow
@on_ranks(2)
def test_dropout_resumes_bit_for_bit(tmp_path):
    got, want = check_dropout_resumes(tmp_path, cp=2)
    assert got == want
