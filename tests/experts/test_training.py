"""Mixtures of experts train as the unmodified model does, however their experts are dealt out."""

import copy
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.passes.place import Changes, keys
from tests.checkpoint import runs
from tests.generation.test_generate import check as check_generation
from tests.models import on_meta, padded, ragged, tiny, tokens, with_lora
from tests.oracle import Trial, accumulate, compare_gradients, gradients, one_batch, two_live_calls, weights
from tests.ranks import on_ranks

slow = pytest.mark.slow
# Rounding cannot change a token's route where it goes to every expert.
EVERY_EXPERT = {"num_experts_per_tok": 4}


def two_batches(rank):
    return [ragged(rank), ragged(rank + 7)]


def check_is_dealt_out(model):
    code, plan = model.generated_code, model.plan
    assert "kernels.grouped_linear(" in code and "grouped_mm" not in code and "index_put" not in code
    assert ("ep.dispatch(" in code) == (plan.ep > 1)
    assert not [line for line in code.splitlines() if "recomputed" in line and "ep.dispatch(" in line]
    down = model.get_parameter(next(name for name, _ in model.named_parameters() if "down_proj" in name))
    each, rank = len(down) // plan.ep, dist.get_rank() // plan.tp % plan.ep
    assert all(rank * each <= box.offsets[0] < (rank + 1) * each for box in down.ownership.boxes)


@pytest.mark.parametrize(
    ("world", "family", "plan"),
    [
        (2, "mixtral", {"ep": 2}),
        *(
            pytest.param(*case, marks=slow)
            for case in (
                (2, "qwen3_moe", {"ep": 1}),
                (4, "qwen3_moe", {"ep": 2, "shard": 4, "recompute": "full"}),
                (2, "qwen3_moe", {"ep": 2, "shard": 1, "recompute": "none"}),
                (4, "qwen3_moe", {"ep": 4, "shard": 2}),
                (4, "mixtral", {"ep": 2, "shard": 2, "offload": "all"}),
                (4, "mixtral", {"ep": 2, "shard": 1, "offload": "optimizer"}),
                (4, "mixtral", {"ep": 2, "shard": 4, "collectives": "hierarchical", "nodes": 2}),
                (4, "mixtral", {"ep": 2, "tp": 2}),
                (4, "qwen3_moe", {"ep": 4, "cp": 2}),
                (6, "qwen3_moe", {"ep": 2, "shard": 3}),
                (8, "mixtral", {"ep": 2, "tp": 2, "cp": 2, "shard": 4}),
            )
        ),
    ],
    ids=str,
)
@on_ranks()
def test_gradients_norm_and_weights_match(world, family, plan):
    trial = Trial(tiny(family), **plan)
    trial.train(one_batch(ragged), accumulate(two_batches, defer=True), two_live_calls(two_batches))
    check_is_dealt_out(trial.model)


@on_ranks(2)
def test_the_routers_loss_stays_per_call_also_where_a_rank_trains_on_nothing_else():
    def step(model, rank):
        output = model(**ragged(rank))
        output.loss.backward()
        return output.loss.detach(), output.aux_loss.detach()

    def lopsided(model, rank):
        """Rank 0's last experts get a gradient only from rank 1's tokens."""
        output = model(**ragged(rank))
        (output.loss if rank else output.aux_loss).backward()
        return ()

    trial = Trial(tiny("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5), ep=2)
    trial.check(step)
    trial.check(lopsided)


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=slow)])
@on_ranks(2)
def test_a_rank_and_an_expert_may_get_no_token(dtype):
    model = tiny("mixtral", layers=1)
    with torch.no_grad():  # One feature outweighs the rest, and sends every token to experts 0 and 1.
        model.model.embed_tokens.weight[:, 0] = 30
        model.model.layers[0].post_attention_layernorm.weight[0] = 1
        model.model.layers[0].mlp.gate.weight[:, 0] = torch.tensor([0.5, 0.5, *[-0.5] * 6])
    trial = Trial(model, ep=2, precision=dtype, offload="activations", offload_horizon=1)
    (trial.check if dtype == "fp32" else trial.check_in_bf16)(one_batch(ragged))
    grad = parcomp.full(model.model.layers[0].mlp.experts.down_proj.grad)
    assert grad[0].any() and grad[1].any() and not grad[2:].any()


@on_ranks(2)
def test_ranks_that_would_exchange_differently_all_get_an_error():
    trial = Trial(tiny("qwen3_moe", layers=1), ep=2)
    model, rank = trial.model, trial.rank
    with pytest.raises(parcomp.ParcompError, match="their calls differ"), torch.set_grad_enabled(not rank):
        model(**ragged(rank))
    trial.check(one_batch(ragged))


@slow
@on_ranks(2)
def test_each_rank_may_have_its_own_mask_form_and_placement():
    def at_random(program, job, budgets):
        rng, recipe = random.Random(str((dist.get_rank(), *job.sizes.values()))), []
        for step in program.steps:
            names = sorted(keys(step.segment).values()) if step.layer is not None else []
            again = frozenset(x for x in names if rng.random() < 0.7)
            recipe.append(Changes(again, frozenset(x for x in names if rng.random() < 0.5) - again))
        return SimpleNamespace(fits=True, recipe=tuple(recipe), memory=SimpleNamespace(peak=0))

    def half_empty(seed):
        batch = padded(seed, "right", rows=4, length=64)
        batch["attention_mask"][1:, 8:], batch["labels"][1:, 8:] = 0, -100
        return batch

    with mock.patch("parcomp.executables.place", at_random):
        trial = Trial(tiny("mixtral", layers=3), ep=2, memory="1GiB", recompute="none")
        for length in range(9, 15):
            trial.check(one_batch(tokens, length, length=length))
        trial.check(accumulate(lambda rank: [half_empty(0) if rank else ragged(0)]))
    assert ("attention_mask" in trial.model.generated_code) == bool(trial.rank)


@slow
@pytest.mark.parametrize("trained", ["adapters", "experts", "routers"])
@on_ranks(4)
def test_frozen_weights(trained):
    model = with_lora(tiny("mixtral")) if trained == "adapters" else tiny("mixtral")
    for name, parameter in model.named_parameters() if trained != "adapters" else ():
        parameter.requires_grad_({"experts": ".experts.", "routers": ".gate."}[trained] in name)
    for shard in (2, 4):
        trial = Trial(copy.deepcopy(model), ep=2, shard=shard)
        trial.check(accumulate(two_batches, defer=True))
        check_is_dealt_out(trial.model)


@slow
@pytest.mark.parametrize("plan", [{"ep": 1}, {"ep": 2}, {"ep": 2, "shard": 1, "reduce": "bf16"}], ids=str)
@on_ranks(2)
def test_bf16(plan):
    trial = Trial(tiny("qwen3_moe", **EVERY_EXPERT), precision="bf16", **plan)
    trial.check_in_bf16(one_batch(tokens, length=32))
    check_is_dealt_out(trial.model)


@slow
@pytest.mark.parametrize("shard", [1, 2])
@on_ranks(2)
def test_eval_and_generate(shard):
    def step(model, rank):
        with torch.no_grad():
            return model(input_ids=ragged(rank)["input_ids"]).logits

    trial = Trial(tiny("mixtral").eval(), ep=2, shard=shard)
    trial.run(step)
    check_generation(trial)


@slow
@pytest.mark.parametrize(
    ("world", "plan"),
    [(2, {"ep": 2, "shard": 1}), (4, {"ep": 2, "shard": 4}), (4, {"ep": 2, "tp": 2})],
    ids=str,
)
@on_ranks()
def test_a_checkpoint_moves_to_a_plan_without_ep_and_back(tmp_path, world, plan):
    runs.check_moves_to_plain_shards_and_back(tmp_path, plan, family="qwen3_moe", layers=1)


@slow
@on_ranks(4)
def test_weights_are_exported_and_read_by_their_boxes(tmp_path):
    model = tiny("mixtral")
    want = weights(model)
    parcomp.compile(model, parcomp.Plan(ep=4, shard=2)).save_pretrained(tmp_path / "out")
    loaded = parcomp.compile(on_meta("mixtral"), parcomp.Plan(ep=2, shard=4), weights=tmp_path / "out")
    runs.assert_same(weights(loaded), want)


@slow
@on_ranks(2)
def test_fp8_attention_beside_dealt_experts_has_the_gradients_that_it_has_without_ep():
    found = []
    for ep in (1, 2):
        model = parcomp.compile(
            tiny("qwen3_moe", layers=1, **EVERY_EXPERT), parcomp.Plan(ep=ep, precision="fp8")
        )
        model(**tokens(model.data_rank, rows=2, length=16)).loss.backward()
        assert "fp8_linear" in model.generated_code
        check_is_dealt_out(model)
        found.append(gradients(model))
    compare_gradients(*found)


@slow
@on_ranks(2)
def test_a_pipeline_runs_the_same_kernels_without_ep():
    trial = Trial(tiny("mixtral"), pp=2)
    trial.check(one_batch(tokens, rows=4))
    assert "kernels.grouped_weight_grad(" in trial.model.generated_code


@pytest.mark.slow
@on_ranks(2)
def test_layers_may_share_their_experts_and_backward_never_sorts_again():
    model = tiny("mixtral")
    model.model.layers[1].mlp.experts = model.model.layers[0].mlp.experts
    trial = Trial(model, ep=2, recompute="full")
    trial.train(one_batch(ragged))
    sorts = [line for line in trial.model.generated_code.splitlines() if "kernels.route(" in line]
    assert sorts and not any("recomputed" in line for line in sorts)
