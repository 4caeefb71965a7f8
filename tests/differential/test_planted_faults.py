"""The random cases catch faults that are planted in the passes, on the ranks and for one case at a time."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

import parcomp
from parcomp import pipeline
from parcomp.ir import functional
from parcomp.ir.graph import aten, packet, prune
from parcomp.ir.operators import ops
from parcomp.passes.context.localise import _Rewriter
from parcomp.passes.partition import rules, terms
from tests.differential import play
from tests.differential.campaign import check_all, smallest
from tests.differential.cases import Case, Round, drawn
from tests.differential.judge import outcome
from tests.differential.models import Blueprint
from tests.oracle import Mismatch

MOST_DRAWS = 40
slow = pytest.mark.slow


def after(name, change):
    """Changes each segment that a pass returns."""
    real = getattr(pipeline, name)
    return mock.patch.object(pipeline, name, lambda *given: real(*given).map_segments(change))


def microbatches_overwrite_each_others_gradients():
    return mock.patch.object(pipeline, "accumulating", lambda program: program)


def a_shared_weight_keeps_only_one_uses_gradient():
    return after("differentiate", lambda segment: replace(segment, accumulated=frozenset()))


def mixing_passes_for_elementwise():
    mixing = aten.cumsum, aten.flip, aten.roll, aten.softmax
    return mock.patch.dict(rules.TABLE, {op: [rules.factor_rule(terms.elementwise)] for op in mixing})


def tensor_parallel_ranks_draw_alike():
    return mock.patch("parcomp.passes.partition.localise.is_random", lambda node: False)


def padding_keeps_the_last_label():
    real = _Rewriter._own
    return mock.patch.object(_Rewriter, "_own", lambda *given: real(*given[:4]))


def a_view_misses_later_writes():
    def read(self, alias):
        return alias.node if isinstance(alias, functional._Alias) else alias

    return mock.patch.object(functional._Rewriter, "read", read)


def the_routers_weights_are_not_sorted():
    def unsorted(segment):
        for node in segment.graph.nodes:
            if packet(node) is ops.reorder and packet(node.args[0]) is aten.reshape:
                node.replace_all_uses_with(node.args[0])
        prune(segment.graph)
        return segment

    return after("fuse_experts", unsorted)


def recomputation_draws_new_masks():
    return mock.patch("parcomp.runtime.draws.seeded", lambda seed, device: contextlib.nullcontext())


def buffers_are_not_updated():
    real = pipeline.fold_layers

    def fold(*given):
        return replace(real(*given), updates=())

    return mock.patch.object(pipeline, "fold_layers", fold)


@pytest.mark.parametrize(
    ("fault", "layout", "family", "symptom"),
    [
        (microbatches_overwrite_each_others_gradients, "pp", None, "gradients"),
        (a_shared_weight_keeps_only_one_uses_gradient, "one rank", "shared", "gradients"),
        (buffers_are_not_updated, "one rank", "running mean", "buffers"),
        pytest.param(mixing_passes_for_elementwise, "pp", "rows reversed", "outputs|gradients", marks=slow),
        pytest.param(mixing_passes_for_elementwise, "cp", "tokens running sum", "outputs", marks=slow),
        pytest.param(tensor_parallel_ranks_draw_alike, "tp", "dropout", "masks repeat", marks=slow),
        pytest.param(padding_keeps_the_last_label, "cp", None, "outputs", marks=slow),
        pytest.param(a_view_misses_later_writes, "one rank", "through views", "outputs", marks=slow),
        pytest.param(the_routers_weights_are_not_sorted, "ep", None, "outputs", marks=slow),
        pytest.param(recomputation_draws_new_masks, "one rank", "dropout", "gradients", marks=slow),
    ],
)
def test_a_planted_fault_is_caught(ranks, fault, layout, family, symptom):
    with pytest.raises(Mismatch, match=f"^({symptom})"):
        check_all(ranks, itertools.islice(drawn(layout, 0, family), MOST_DRAWS), fault)


def refusing(*given, **keywords):
    raise parcomp.PlanError("planted")


def everything_is_refused():
    return mock.patch.object(parcomp, "compile", refusing)


def test_refusing_everything_does_not_pass(ranks):
    with pytest.raises(AssertionError, match="too few were compared"):
        check_all(ranks, itertools.islice(drawn("shard"), 3), everything_is_refused)


def one_rank_refuses_at_the_end():
    real = play.finish_round
    return mock.patch.object(play, "finish_round", lambda *x: real(*x) or (dist.get_rank() and refusing()))


def test_a_refusal_on_one_rank_alone_does_not_pass(ranks):
    with pytest.raises(Mismatch, match="only some ranks refused"):
        outcome(ranks, Case(Blueprint(((("linear", 0, 0),),)), 2), one_rank_refuses_at_the_end)


@slow
def test_a_failing_case_shrinks_to_its_cause(ranks):
    layer = ("mlp", 0, 1), ("counter", 0, 1), ("causal", 0, 2)
    case = Case(Blueprint((layer,) * 3, "tokens", "mean"), 2, {"shard": 2, "recompute": 1}, (Round(),) * 2)
    assert smallest(ranks, case, buffers_are_not_updated, Mismatch) == Case(Blueprint((layer[1:2],)))
