"""Language models in a pipeline train as they do in one process, whatever the batch."""

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp import ParcompError
from tests.models import packed, padded, ragged, tiny, tokens, with_lora, with_prompt
from tests.oracle import Trial, accumulate, compare, compare_gradients, one_batch, two_live_calls
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT, seeded_steps
from tests.training.watching import from_every_rank, traces
from tests.zoo import ZOO

# As the documented loop calls, so that `compile`'s trace serves it.
EXAMPLE = tokens(0) | {"num_items_in_batch": 1.0}
slow = pytest.mark.slow


def account(model):
    text = model.generated_code.split("# Pipeline parallelism:")[1].split("import")[0]
    return " ".join(text.replace("#", "").split())


def mean_loss(make, **options):
    """The model divides by its own count, so data ranks scale their gradients differently."""

    def step(model, data_rank):
        loss = model(**make(data_rank, **options)).loss
        ((1 + data_rank) * loss).backward()
        return loss.detach()

    return step


@on_ranks(2)
def test_one_trace_serves_every_batch():
    trial = Trial(tiny(), example=EXAMPLE, pp=2, microbatches=3)
    with traces() as traced:
        trial.train(*(one_batch(ragged, rows=rows) for rows in (7, 3, 2)))
    assert traced.call_count == 0
    assert "1F1B" in account(trial.model)
    owned = [sum(p.local.numel() for p in layer.parameters()) for layer in trial.model.model.layers]
    assert [n > 0 for n in owned] == [dist.get_rank() == 0, dist.get_rank() == 1]


@on_ranks(2)
def test_the_loss_is_weighted_by_tokens_and_a_microbatch_may_have_none():
    trial = Trial(tiny(), example=tokens(0), pp=2)
    trial.check(mean_loss(lambda _: with_prompt(tokens(0, rows=4), [11, 1, 9, 11])))
    trial.check(lambda model, _: model(**with_prompt(tokens(0), [11] * 3)).loss.backward())


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (4, {"pp": 2, "shard": 2, "keep_gathered": 0, "interleave": 2, "recompute": "full"}),
        (4, {"pp": 2, "tp": 2}),
        pytest.param(4, {"pp": 2, "shard": 2}, marks=slow),
        pytest.param(4, {"pp": 2, "shard": 1, "kernels": "torch", "microbatches": 2}, marks=slow),
        pytest.param(4, {"pp": 2, "cp": 2, "offload": "all", "offload_horizon": 1}, marks=slow),
        pytest.param(4, {"pp": 4, "offload": "activations", "offload_horizon": 1}, marks=slow),
        pytest.param(3, {"pp": 3, "recompute": 1, "keep_gathered": 1, "prefetch": 2}, marks=slow),
        pytest.param(8, {"pp": 2, "tp": 2, "shard": 2, "offload": "optimizer"}, marks=slow),
        pytest.param(8, {"pp": 2, "tp": 2, "cp": 2, "interleave": 2, "keep_gathered": 0}, marks=slow),
        pytest.param(8, {"pp": 2, "shard": 4, "collectives": "hierarchical", "nodes": 4}, marks=slow),
    ],
    ids=str,
)
@on_ranks()
def test_it_composes_with_the_rest_of_a_plan(world, plan):
    trial = Trial(tiny(layers=4, tie_word_embeddings=True), example=EXAMPLE, **plan)

    def batches(rank):  # Data ranks have different numbers of microbatches.
        return [ragged(rank), ragged(rank + 3), ragged(rank + 6)]

    trial.train(accumulate(batches, defer=True), accumulate(batches))
    trial.check(two_live_calls(lambda rank: batches(rank)[:2]))
    assert "a tied copy of root" in account(trial.model)
    assert ("1F1B" in account(trial.model)) == ("kernels" not in plan)  # Plain operators return the logits.


@slow
@on_ranks(4)
def test_data_ranks_may_scale_their_losses_differently():
    Trial(tiny(), example=tokens(0), pp=2, shard=2).check(mean_loss(ragged))


@slow
@pytest.mark.parametrize("family", ["mistral", "gpt2", "gemma3_text", "falcon"])
@on_ranks(2)
def test_masks_and_positions_reach_every_stage(family):
    trial = Trial(tiny(family), pp=2)
    for where in ("left", "right", "holes"):
        trial.check(one_batch(padded, where=where))
        assert "1F1B" in account(trial.model)
    trial.check(one_batch(packed, rows=3, length=19))
    assert "1F1B" in account(trial.model)


@slow
@pytest.mark.parametrize("plan", [{}, {"tp": 2}, {"shard": 2, "keep_gathered": 0, "interleave": 2}], ids=str)
@on_ranks(4)
def test_every_kind_of_call(plan):
    trial = Trial(tiny(layers=4).eval(), pp=2, **plan)

    def evaluated(model, rank):
        with torch.no_grad():
            output = model(**ragged(rank))
        return output.loss, output.logits

    def through_outputs(model, rank):
        output = model(**ragged(rank), output_hidden_states=True)
        (output.loss + output.logits.square().mean() + output.hidden_states[1].sin().sum()).backward()
        return output.loss, output.logits, output.hidden_states

    def through_one_output(model, rank):
        model(**ragged(rank), output_hidden_states=True).hidden_states[1].sin().sum().backward()

    def from_embeddings(model, rank):
        x = torch.randn(3, 9, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        model(inputs_embeds=x, labels=tokens(rank, 3, 9)["labels"]).loss.backward()
        return x.grad

    trial.run(evaluated)
    trial.check(through_outputs)
    assert "until backward()." in account(trial.model)
    trial.check(through_one_output)
    for model in trial.models:
        model.train()
    trial.check(from_embeddings)
    trial.check(one_batch(tokens, rows=1, length=3))
    trial.check(one_batch(tokens, rows=5, length=2))


@slow
@on_ranks(2)
def test_forward_leaves_the_gradients_alone_and_backward_runs_once():
    model = parcomp.compile(tiny(), parcomp.Plan(pp=2))
    loss = model(**tokens(0)).loss
    assert all(parameter.grad is None for parameter in model.parameters())
    loss.backward(retain_graph=True)
    with pytest.raises(ParcompError, match="already run"):
        loss.backward()
    with pytest.raises(ParcompError, match=r"ranks 0 and 1 compute one call together \(pp=2\)"):
        model(**tokens(dist.get_rank()))
    with pytest.raises(ParcompError, match="the same loss"):
        ((1 + dist.get_rank()) * model(**tokens(0)).loss).backward()


@slow
@on_ranks(4)
def test_data_ranks_that_gather_for_each_pass_may_make_different_calls():
    trial = Trial(tiny(), pp=2, shard=2, keep_gathered=0)
    trial.check(mean_loss(lambda rank: ragged(rank) | {"output_hidden_states": rank == 1}))
    trial.check(mean_loss(lambda rank: {k: x[1 : 2 + 2 * rank] for k, x in padded(0, "left", 4).items()}))


@slow
@on_ranks(2)
def test_dropout_is_replayed_and_differs_between_stages_and_microbatches():
    seen = []
    for recompute in ("none", "full"):
        model = parcomp.compile(tiny("gpt2", **GPT2_DROPOUT), parcomp.Plan(pp=2, recompute=recompute))
        seen.append(seeded_steps(model, dist.get_rank()))
    compare("losses", *({"loss": losses} for losses, _ in seen))
    compare_gradients(*(grads for _, grads in seen))
    row = tokens(0, rows=1)["input_ids"]
    with torch.no_grad():
        first, second = model(input_ids=row.expand(2, -1)).logits
    assert not torch.allclose(first, second)


@slow
@pytest.mark.parametrize("plan", [{"precision": "bf16"}, {"precision": "bf16", "reduce": "bf16"}], ids=str)
@on_ranks(4)
def test_bf16(plan):
    trial = Trial(tiny(tie_word_embeddings=True), pp=2, **plan)
    trial.check_in_bf16(one_batch(ragged))
    trial.check_in_bf16(one_batch(padded, where="left"))


@slow
@on_ranks(2)
def test_the_routers_loss_is_that_of_the_whole_batch():
    trial = Trial(tiny("mixtral"), example=EXAMPLE, pp=2)
    trial.check(one_batch(ragged))
    assert "1F1B" in account(trial.model)
    trial.check(one_batch(lambda seed: padded(seed, "right") | {"output_router_logits": True}))
    assert "until backward()." in account(trial.model)


@slow
@on_ranks(2)
def test_lora_leaves_the_first_stage_nothing_to_train():
    trial = Trial(with_lora(tiny(layers=4), layers_to_transform=[3]), example=EXAMPLE, pp=2)
    trial.train(one_batch(ragged))
    assert from_every_rank("layer_backward" in trial.model.generated_code) == [False, True]


@slow
@pytest.mark.filterwarnings("ignore:parcomp runs this model's own")
@pytest.mark.parametrize("name", ZOO)
@on_ranks(2)
def test_the_models_of_the_docs_match_one_process(name):
    entry = ZOO[name]
    trial = Trial(entry.build(), example=entry.batch(0), pp=2)

    def step(model, data_rank):
        loss = model(**entry.batch(2 + 2 * data_rank))["loss"]
        loss.backward()
        return loss.detach()

    trial.check(step)
    assert ("one microbatch" in account(trial.model)) == (name == "ResNet"), account(trial.model)
