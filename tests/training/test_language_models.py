"""transformers models train as the unmodified model does, under every way of sharding them."""

import pytest
import torch
import torch.nn.functional as F

from tests.models import on_meta, packed, padded, ragged, tiny, tokens, with_lora
from tests.oracle import ADAMW, Trial, accumulate, compare, flatten, one_batch, weights, whole
from tests.ranks import on_ranks
from tests.training.watching import collectives, from_every_rank, live_bytes, storage_bytes


def micro_batches(seed, defer):
    return accumulate(lambda rank: [ragged(seed + rank), ragged(seed + rank + 7)], defer)


@pytest.mark.parametrize(
    ("world", "shard", "recompute", "tied"),
    [
        (1, 1, "none", True),
        (2, 2, "full", False),
        (2, 1, "auto", True),
        (3, 3, 1, True),
        (4, 4, "none", False),
        (4, 2, "full", True),
        (4, 1, "none", False),
    ],
)
@on_ranks()
def test_llama_matches_in_gradients_norm_and_weights(world, shard, recompute, tied):
    trial = Trial(tiny(layers=3, tie_word_embeddings=tied), shard=shard, recompute=recompute)
    assert trial.model.plan.shard == shard
    trial.train(one_batch(ragged), micro_batches(20, defer=False), micro_batches(40, defer=True))
    first, *others = from_every_rank(weights(trial.model))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize(
    ("family", "recompute"), [("qwen2", "none"), ("qwen3", "full"), ("mistral", "none"), ("gpt2", 1)]
)
@on_ranks(2)
def test_family_matches_on_plain_padded_and_packed_batches(family, recompute):
    trial = Trial(tiny(family), shard=2, recompute=recompute)
    trial.train(one_batch(ragged), one_batch(ragged, 1))
    trial.check(one_batch(tokens, length=4))  # shorter than Mistral's window, which the others exceed
    for where in ("right", "holes", "left"):
        trial.check(one_batch(padded, where=where))
    trial.check(one_batch(packed))


@on_ranks(2)
def test_plain_operators_match_and_return_the_logits():
    trial = Trial(tiny(attention_bias=True, mlp_bias=True, num_key_value_heads=1), shard=2, kernels="torch")

    def step(model, rank):
        output = model(**ragged(rank))
        output.loss.backward()
        return output.loss, output.logits

    trial.train(step, step)


@on_ranks(2)
def test_mixtral_matches_when_experts_get_no_token_on_one_rank():
    trial = Trial(tiny("mixtral"), shard=2)
    # Three tokens reach at most six of the eight experts.
    trial.train(accumulate(lambda rank: [ragged(1) if rank else tokens(0, rows=1, length=3)]))


@pytest.mark.parametrize(("world", "shard"), [(2, 1), (2, 2), pytest.param(4, 4, marks=pytest.mark.slow)])
@on_ranks()
def test_router_loss_has_the_same_weight_under_every_plan(world, shard):
    model = tiny("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    Trial(model, shard=shard).train(micro_batches(0, defer=False))


@on_ranks(2)
def test_lora_trains_in_flat_memory_and_never_reduces_frozen_weights():
    trial = Trial(with_lora(tiny(layers=8)), shard=2, recompute="full")
    model, step = trial.model, one_batch(ragged)
    frozen = {name: whole(p) for name, p in model.named_parameters() if not p.requires_grad}
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = trial.train(step, one_batch(ragged, 1))
    assert {id(p) for p in optimizer.state} == {id(p) for p in trainable}
    assert all(torch.equal(whole(model.get_parameter(name)), before) for name, before in frozen.items())

    with collectives("reduce_scatter") as reduced, collectives("gather") as gathered:
        step(model, trial.rank)
    needed = sum(p.numel() for p in trainable)
    assert needed <= sum(tensor.numel() for tensor in reduced) < 2 * needed  # leaves room for padding
    assert 0 < storage_bytes(gathered) < storage_bytes(frozen.values()) / 2

    sizes = []
    for _ in range(3):
        step(model, trial.rank)
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(live_bytes())
    assert sizes[2] <= sizes[1] <= sizes[0]


@on_ranks(2)
def test_lora_with_a_trainable_head_matches():
    Trial(with_lora(tiny(), modules_to_save=["lm_head"]), shard=2).train(
        one_batch(ragged), one_batch(ragged, 1)
    )


@on_ranks(2)
def test_preference_loss_over_two_calls_and_a_frozen_model_matches():
    policy = Trial(tiny(), shard=2, recompute="full")
    frozen = Trial(tiny(seed=1).requires_grad_(False).eval(), shard=2)

    def log_likelihood(model, ids):
        scores = model(input_ids=ids).logits[:, :-1].log_softmax(-1)
        return scores.gather(-1, ids[:, 1:, None]).mean((1, 2))

    def step(model, rank):
        anchor = frozen.model if model is policy.model else frozen.oracle.copies[rank]
        pair = tokens(rank, length=9)["input_ids"], tokens(rank + 5, length=12)["input_ids"]
        chosen, rejected = (log_likelihood(model, ids) - log_likelihood(anchor, ids) for ids in pair)
        loss = -F.logsigmoid(chosen - rejected).mean()
        loss.backward()
        return loss

    policy.train(step, step)
    assert all(parameter.grad is None for parameter in frozen.model.parameters())


@on_ranks(2)
def test_tied_model_from_meta_keeps_one_parameter_and_one_optimizer_state():
    trial = Trial(on_meta(tie_word_embeddings=True), twin=tiny(tie_word_embeddings=True), seed=3, shard=2)
    trial.adopt_weights()
    optimizer = trial.train(*(one_batch(ragged, seed) for seed in range(3)))
    model = trial.model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(optimizer.state) == len(list(trial.oracle.model.parameters()))
    state = model.state_dict()
    assert torch.equal(whole(state["lm_head.weight"]), whole(state["model.embed_tokens.weight"]))


@on_ranks(2)
def test_optimizer_built_after_an_eval_call_updates_every_parameter():
    trial = Trial(tiny(), shard=2)

    def evaluate(model, rank):
        with torch.no_grad():
            output = model.eval()(**ragged(rank))
        model.train()
        return output.loss, output.logits

    def fused(model):
        return torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)

    before, first = weights(trial.model), trial.run(evaluate)
    kept = [tensor.clone() for tensor in first]
    trial.train(*(one_batch(ragged, seed) for seed in range(3)), optimizer=fused)
    assert not any(torch.equal(before[name], after) for name, after in weights(trial.model).items())
    trial.run(evaluate)
    compare("outputs held across later calls", flatten(first), flatten(kept))
