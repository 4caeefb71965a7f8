"""A run goes on from its checkpoint under any plan, and in one plain process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import parcomp
from parcomp.checkpoint import transfer
from parcomp.runtime import meeting
from tests.checkpoint import runs
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT

SAVED = {"shard": 2, "tp": 2}
MODEL = {"family": "qwen3", "tie_word_embeddings": True, "num_key_value_heads": 1}


def unbroken(path, plan=SAVED, others="ranks 1-3"):
    state = runs.start(plan, **MODEL)
    runs.train(state, 2)
    if dist.get_rank() == 0:
        absent = pytest.raises(parcomp.CheckpointError, match=f"{others} did not call parcomp.save within")
        with mock.patch.object(meeting, "SHORT_WAIT", 0.2), absent:
            parcomp.save(path, state)
        assert not path.exists()
    dist.barrier()
    with mock.patch.object(transfer, "CHUNK_BYTES", 1000):
        parcomp.save(path, state)
    contents, losses = runs.contents(state), runs.train(state, 2)
    parcomp.load(path, state)
    return contents, losses, runs.contents(state), runs.train(state, 2)


def resumed(path, plan, fused=None, save_to=None, steps=2):
    state = runs.start(plan, seed=1, fused=fused, **MODEL)
    parcomp.load(path, state)
    assert all(group["fused"] is fused for group in state["optimizer"].param_groups)
    if save_to:
        parcomp.save(save_to, state)
    return runs.contents(state), runs.train(state, steps)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "step-2"
    return path, *ranks.run(4, unbroken, path)[0]


def check(results, saved):
    for contents, losses in results:
        runs.assert_same(contents, saved[1])
        assert losses == pytest.approx(saved[2], rel=1e-5)


def test_rank_0_alone_is_refused_and_a_proper_save_then_resumes_bit_for_bit(saved):
    _, contents, losses, contents_again, losses_again = saved
    runs.assert_same(contents_again, contents)
    assert losses_again == losses


@pytest.mark.slow
def test_a_new_model_under_the_same_plan_resumes_bit_for_bit(ranks, saved):
    results = ranks.run(4, resumed, saved[0], SAVED)
    check(results, saved)
    assert results[0][1] == saved[2]


@pytest.mark.slow
def test_one_of_two_tensor_parallel_ranks_is_refused_and_a_new_model_resumes(ranks, tmp_path):
    path, plan = tmp_path / "step-2", {"tp": 2}
    _, losses, *_ = ranks.run(2, unbroken, path, plan, "rank 1")[0]
    assert [found for _, found in ranks.run(2, resumed, path, plan)] == [losses] * 2


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (3, {"shard": 3}),
        pytest.param(4, {"shard": 2, "offload": "optimizer"}, marks=pytest.mark.slow),
        pytest.param(4, {"shard": 1, "tp": 2}, marks=pytest.mark.slow),
        pytest.param(1, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_another_plan_gets_the_same_moments_and_losses(ranks, saved, tmp_path, world, plan):
    check(ranks.run(world, resumed, saved[0], plan, fused=True, save_to=tmp_path / "again"), saved)
    check([resumed(tmp_path / "again", None)], saved)


def test_one_plain_process_gets_the_same_moments_and_losses(saved):
    check([resumed(saved[0], None)], saved)


@on_ranks(4)
def test_uneven_and_empty_shards_round_trip_and_replicas_write_once(tmp_path):
    first = runs.small()
    want = runs.contents(first)
    dist.barrier()  # A new worker may still be importing.
    parcomp.save(tmp_path / "plain", first)
    previous, sizes = "plain", []
    for at, plan in enumerate([{"shard": 4}, {"shard": 2, "offload": "optimizer"}, {"shard": 1}]):
        state = runs.small(plan, seed=at + 1, stepped=at % 2)
        parcomp.load(tmp_path / previous, state)
        runs.assert_same(runs.contents(state), want)
        parcomp.save(tmp_path / (previous := str(at)), state)
        files = list((tmp_path / previous).glob("*/rank-*"))
        assert sum(bool(tensors_in(file, "model.")) for file in files) > 1
        sizes.append(sum(x.numel() for file in files for x in tensors_in(file, ("model.", "optimizer."))))
        runs.made_up_step(state)
    runs.holds(tmp_path / previous, want)
    assert set(sizes) == {sum(x.numel() for x in want.values() if torch.is_tensor(x))}
    runs.made_up_step(first)
    assert runs.contents(state)["state.model.0.weight"].equal(first["model"][0].weight)


def tensors_in(file, prefixes):
    return [x for name, x in load_file(file).items() if name.startswith(prefixes)]


@on_ranks(2)
def test_sharded_tensors_in_plain_values_reshard_where_there_is_one_to_fill(tmp_path):
    model = runs.small({"shard": 2})["model"]
    average = {name: p.detach() * 2 for name, p in model.named_parameters()}
    parcomp.save(tmp_path, {"weights": model.state_dict(), "average": average})

    other = runs.small({"shard": 1}, seed=1)["model"]
    into = {name: torch.zeros_like(p) for name, p in other.named_parameters()}
    parcomp.load(tmp_path, {"weights": other.state_dict(), "average": into})
    runs.assert_same(runs.contents({"x": other, "y": into}), runs.contents({"x": model, "y": average}))
    runs.refuses(tmp_path, {"average": None}, "average.0.weight was saved in shards")
    runs.refuses(
        tmp_path, {"average": into | {"new": other[0].bias + 1}}, "under a name that it was not saved"
    )


@on_ranks(2)
def test_frozen_weights_load_across_precisions(tmp_path):
    def frozen(seed, precision):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 3))
        return parcomp.compile(model, parcomp.Plan(precision=precision))

    model, other = frozen(0, "bf16"), frozen(1, "fp32")
    parcomp.save(tmp_path, {"model": model})
    parcomp.load(tmp_path, {"model": other})
    assert model[0].weight.dtype == torch.bfloat16
    assert parcomp.full(other[0].weight).equal(parcomp.full(model[0].weight).float())


def check_dropout_resumes(path, background=False, **plan):
    def start(seed):
        model = runs.models.tiny("gpt2", seed, hidden=32, layers=plan.get("pp", 1), **GPT2_DROPOUT)
        parcomp.compile(model, parcomp.Plan(**plan), seed=seed)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "data": runs.Data(),
            "step": 0,
        }

    state = start(0)
    torch.manual_seed(dist.get_rank())
    runs.train(state, 1)
    parcomp.save(path, state, background=background)
    want = runs.train(state, 2)
    state = start(1)
    parcomp.load(path, state, rng=False)
    assert runs.train(state, 1) != want[:1]
    parcomp.load(path, state)
    return runs.train(state, 2), want


@pytest.mark.parametrize("plan", [{"shard": 2}, pytest.param({"tp": 2}, marks=pytest.mark.slow)], ids=str)
@on_ranks(2)
def test_dropout_resumes_bit_for_bit_from_a_save_that_training_overlapped(tmp_path, plan):
    got, want = check_dropout_resumes(tmp_path, background=True, **plan)
    assert got == want
