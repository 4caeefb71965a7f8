"""A run moves between plans with and without context parallelism."""

import pytest

import parcomp
from tests.checkpoint import runs
from tests.checkpoint.test_resharding import check_dropout_resumes
from tests.context.test_language_models import slow
from tests.ranks import on_ranks


@pytest.mark.parametrize(
    ("world", "plan"), [(2, {"cp": 2}), pytest.param(4, {"cp": 2, "tp": 2}, marks=slow)], ids=str
)
@on_ranks()
def test_a_checkpoint_moves_to_a_plan_without_cp_and_back(tmp_path, world, plan):
    states = [runs.start(x, seed=seed, layers=1) for seed, x in enumerate((plan, {"shard": 2}))]
    for step, (saving, loading) in enumerate((states, states[::-1])):
        runs.train(saving, 1)
        parcomp.save(tmp_path / str(step), saving)
        parcomp.load(tmp_path / str(step), loading)
        runs.assert_same(runs.contents(loading), runs.contents(saving))
        assert runs.train(loading, 2) == pytest.approx(runs.train(saving, 2), rel=1e-5)


@slow
@on_ranks(2)
def test_dropout_resumes_bit_for_bit(tmp_path):
    got, want = check_dropout_resumes(tmp_path, cp=2)
    assert got == want
