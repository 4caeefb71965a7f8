"""What ranks send each other: tied weights once, and nothing across replicas inside `no_sync`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.ir.schedule import Action
from parcomp.passes.schedule import itinerary
from tests.lowering import lower
from tests.models import ragged, tiny
from tests.oracle import Trial, backward_through, no_sync, one_batch
from tests.ranks import on_ranks
from tests.training.plain_models import Branching, Gpt, Mlp, TiedLinears, build, call, draw
from tests.training.watching import collectives, from_every_rank, storage_bytes


def check_sent_once(trial, step, weight):
    """`weight` is larger than any layer, so a collective of its size can only be its own."""
    with collectives("gather") as gathered, collectives("reduce_scatter") as reduced:
        step(trial.model, trial.rank)
    for sent in (gathered, reduced):
        sizes = [tensor.nbytes for tensor in sent]
        assert sum(size // (4 * weight.numel()) for size in sizes) == 1, sizes
    trial.check(step)


@on_ranks(2)
def test_tied_head_is_gathered_once_and_reduced_once():
    trial = Trial(tiny(vocab_size=1024, tie_word_embeddings=True), shard=2)
    check_sent_once(trial, one_batch(ragged), trial.model.lm_head.weight)


@on_ranks(2)
def test_weight_shared_by_two_linears_is_gathered_once_and_reduced_once():
    trial = Trial(build(TiedLinears), shard=2)
    assert trial.model.first.weight is trial.model.second.weight
    check_sent_once(trial, call(TiedLinears), trial.model.first.weight)
    stored = storage_bytes(p.local for p in trial.model.parameters())
    assert trial.model.first.weight.nbytes / 2 < stored < trial.model.first.weight.nbytes


def test_weight_shared_by_two_linears_has_one_place_one_gather_and_one_reduction_in_the_schedule():
    schedule = lower(build(TiedLinears), *draw(TiedLinears, 0), shard=2)
    (unit,) = (unit for unit, _, slot in schedule.program.storage.slots() if slot.shape == (96, 96))
    for action in (Action.GATHER, Action.REDUCE):
        assert sum(task.action is action and task.subject == unit for task in schedule.tasks) == 1


@on_ranks(2)
def test_ranks_with_different_hash_seeds_run_the_same_program():
    model = parcomp.compile(tiny(), parcomp.Plan(shard=2))
    assert len(set(from_every_rank(hash("a set's order")))) == 2
    assert len(set(from_every_rank(model.generated_code))) == 1


@on_ranks(2)
def test_a_rank_whose_collectives_come_in_another_order_stops_all_in_compile():
    def reordered(*given):
        return list(itinerary(*given))[:: -1 if dist.get_rank() else 1]

    refusal = pytest.raises(parcomp.PlanError, match="disagree about the order of collectives")
    with mock.patch("parcomp.api.itinerary", reordered), refusal:
        parcomp.compile(build(Mlp), parcomp.Plan(shard=2))


@on_ranks(2)
def test_nothing_is_gathered_without_sharding():
    trial = Trial(build(Mlp), shard=1)
    with collectives("gather") as gathered:
        call(Mlp)(trial.model, trial.rank)
    assert not gathered


@pytest.mark.parametrize(("world", "shard"), [(2, 1), (4, 2)])
@on_ranks()
def test_no_sync_around_backward_skips_the_all_reduce_across_replicas(world, shard):
    def backward_inside(model, rank):
        outputs = model(*draw(Gpt, rank))
        with no_sync(model):
            backward_through(outputs)

    def forward_inside(model, rank):
        with no_sync(model):
            outputs = model(*draw(Gpt, rank + 5))
        backward_through(outputs)

    trial = Trial(build(Gpt), shard=shard, keep_logits=True)
    with collectives("all_reduce") as inside, collectives("reduce_scatter") as scattered:
        trial.run(backward_inside)
    flags = len(list(trial.model.parameters()))
    assert len(inside) <= 1
    assert all(tensor.numel() <= 2 * flags for tensor in inside)
    assert bool(scattered) == (shard > 1)
    with collectives("all_reduce") as outside:
        trial.run(forward_inside)
    assert any(tensor.numel() > 2 * flags for tensor in outside)
    trial.check_gradients()


@pytest.mark.parametrize(("world", "shard"), [(4, 2), (2, 1), (2, 2)])
@on_ranks()
def test_gradients_are_complete_after_any_mixture_of_synced_and_deferred_calls(world, shard):
    def deferred(model, rank):
        with no_sync(model):
            return call(Branching, 1, detour=rank == world - 1)(model, rank)

    trial, synced = Trial(build(Branching), shard=shard), call(Branching, detour=False)
    trial.check(deferred, synced)  # some weights are used only by one rank, and only while deferring
    trial.check(synced, deferred, deferred, synced, synced)
    for set_to_none in (True, False):
        trial.check(deferred, synced)
        trial.run(deferred)
        trial.zero_grad(set_to_none)  # must also drop what was waiting for the all-reduce
        trial.run(synced)
        trial.check_gradients()


@on_ranks(2)
def test_gradients_can_be_reduced_in_bf16():
    trial = Trial(build(Gpt), shard=2, precision="bf16", reduce="bf16", keep_logits=True)
    with collectives("reduce_scatter") as reduced:
        call(Gpt)(trial.model, trial.rank)
    assert {tensor.dtype for tensor in reduced} == {torch.bfloat16}
    trial.check_in_bf16(call(Gpt))
