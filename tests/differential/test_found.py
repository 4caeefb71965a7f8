"""Cases that have failed, each made small. None may be refused."""

import pytest

from tests.differential.cases import Call, Case, Round
from tests.differential.judge import EQUAL, outcome
from tests.differential.models import Blueprint

slow = pytest.mark.slow


def layers(*parts, **options):
    return Blueprint((tuple((name, 0, 1) for name in parts),) * 2, **options)


@pytest.mark.parametrize(
    "part",
    [*(pytest.param(x, marks=slow) for x in ("its own backward", "an operator")), "an operator with a rule"],
)
def test_a_pipeline_gives_a_backward_that_clips_the_gradient_as_the_loss_scales_it(ranks, part):
    assert outcome(ranks, Case(layers("linear", part, head="mean"), 2, {"pp": 2})) == EQUAL


def test_a_backward_that_clips_a_weights_gradient_gets_that_of_all_microbatches(ranks):
    assert outcome(ranks, Case(layers("a weight's own backward"), 2, {"pp": 2})) == EQUAL


def test_a_backward_of_its_own_after_the_microbatches_leaves_the_generator_alone(ranks):
    case = Case(layers("linear", "a penalty's own backward"), 2, {"pp": 2, "microbatches": 2})
    assert outcome(ranks, case) == EQUAL


@slow
def test_a_data_rank_whose_gradient_reaches_only_an_input_joins_the_pipelines_reductions(ranks):
    rounds = (Round((Call(seeded=("last", "all")),)),)
    case = Case(layers("linear", "an input returned"), 4, {"pp": 2, "shard": 2}, rounds, input_grad=True)
    assert outcome(ranks, case) == EQUAL


@pytest.mark.parametrize("part", ["a token and a row", "through a flat view"])
def test_a_write_to_a_view_is_traced(ranks, part):
    assert outcome(ranks, Case(layers(part))) == EQUAL


@slow
def test_a_mixture_that_is_weighted_early_runs_on_a_share_of_the_tokens(ranks):
    case = Case(layers("mixture, weighted early"), 2, {"ep": 2, "cp": 2, "shard": 2})
    assert outcome(ranks, case) == EQUAL
