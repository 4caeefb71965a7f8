"""Language models under context parallelism train as they do in one process, whatever the batch."""

import pytest
import torch
import torch.distributed as dist

import parcomp
from tests.models import packed, padded, ragged, tiny, tokens, with_lora, with_prompt
from tests.oracle import Trial, accumulate, compare, compare_gradients, one_batch, two_live_calls
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT, seeded_steps
from tests.training.watching import from_every_rank, traces
from tests.zoo import ZOO

# As the documented loop calls, so that `compile`'s trace serves it.
EXAMPLE = tokens(0) | {"num_items_in_batch": 1.0}
METHODS = {"heads": "cp.to_heads(", "gather": "kernels.share_attention("}
slow = pytest.mark.slow


def account(model):
    text = model.generated_code.split("# Context parallelism:")[1].split("import")[0]
    return " ".join(text.replace("#", "").split())


def check_is_split(model, method):
    assert [name for name, call in METHODS.items() if call in model.generated_code] == [method]
    assert "all tokens" not in account(model)


@pytest.mark.parametrize("method", METHODS)
@on_ranks(2)
def test_one_trace_serves_every_length(method):
    trial = Trial(tiny(), example=EXAMPLE, shard=1, cp=2, cp_attention=method)
    with traces() as traced:  # A length of 5 leaves the first rank a chunk of padding.
        trial.train(*(one_batch(tokens, length, length=length) for length in (16, 11, 5, 3)))
    assert traced.call_count == 0
    check_is_split(trial.model, method)
    trial.check(
        lambda model, _: model(**with_prompt(tokens(0), [11] * 3), num_items_in_batch=1.0).loss.backward()
    )


@pytest.mark.parametrize(
    ("world", "plan", "method"),
    [
        (4, {"cp": 2, "shard": 4, "recompute": "full"}, "heads"),
        (4, {"cp": 2, "tp": 2, "cp_attention": "gather"}, "gather"),
        pytest.param(4, {"cp": 2, "tp": 2, "recompute": "full"}, "heads", marks=slow),
        pytest.param(4, {"cp": 4, "shard": 2, "offload": "all"}, "heads", marks=slow),
        pytest.param(4, {"cp": 2, "shard": 1, "kernels": "torch"}, "heads", marks=slow),
        pytest.param(3, {"cp": 3, "recompute": "full", "offload": "activations"}, "gather", marks=slow),
        pytest.param(6, {"cp": 2, "shard": 3}, "heads", marks=slow),
        pytest.param(8, {"cp": 2, "tp": 2, "shard": 2}, "heads", marks=slow),
        pytest.param(8, {"cp": 4, "tp": 2, "collectives": "hierarchical", "nodes": 2}, "gather", marks=slow),
    ],
    ids=str,
)
@on_ranks()
def test_it_composes_with_the_rest_of_a_plan(world, plan, method):
    trial = Trial(tiny(tie_word_embeddings=True), example=EXAMPLE, **plan)

    def batches(rank):
        return [ragged(rank), ragged(rank + 3), ragged(rank + 6)]

    trial.train(accumulate(batches, defer=True), accumulate(batches))
    trial.check(two_live_calls(lambda rank: batches(rank)[:2]))
    check_is_split(trial.model, method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "family", ["mistral", *(pytest.param(x, marks=slow) for x in ("qwen3", "gemma3_text"))]
)
@on_ranks(2)
def test_padding_documents_and_windows_reach_across_shares(family, method):
    model = tiny(family, layers=1 + (family != "mistral"))
    trial = Trial(model, example=padded(0, "left") | {"num_items_in_batch": 1.0}, cp=2, cp_attention=method)
    for where in ("left", "right", "holes", "none"):
        trial.check(one_batch(padded, where=where))
    trial.check(one_batch(packed, length=19))
    check_is_split(trial.model, method)


@slow
@on_ranks(6)
def test_tensor_parallel_ranks_with_uneven_heads_may_attend_in_different_ways():
    model = tiny(num_attention_heads=4, num_key_value_heads=4)
    trial = Trial(model, example=EXAMPLE, tp=3, cp=2, recompute="full")
    trial.train(one_batch(ragged))
    assert from_every_rank(METHODS["heads"] in model.generated_code) == [True, False, False] * 2


@slow
@pytest.mark.parametrize("method", METHODS)
@on_ranks(4)
def test_every_kind_of_call(method):
    trial = Trial(tiny(layers=1).eval(), cp=4, cp_attention=method)

    def logits(model, rank, length=11):
        with torch.no_grad():
            return model(input_ids=tokens(rank, length=length)["input_ids"]).logits

    def through_outputs(model, rank):
        output = model(**ragged(rank), output_hidden_states=True)
        (output.loss + output.logits.square().mean() + output.hidden_states[0].sin().sum()).backward()
        return output.loss, output.logits, output.hidden_states

    def from_embeddings(model, rank):
        x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        model(inputs_embeds=x, labels=tokens(rank, 2, 9)["labels"]).loss.backward()
        return x.grad

    trial.run(logits)
    trial.run(lambda model, rank: logits(model, rank, length=1))
    trial.check(through_outputs)
    for model in trial.models:
        model.train()
    trial.check(from_embeddings)
    trial.check(one_batch(tokens, rows=1, length=3))


@slow
@pytest.mark.parametrize(("method", "tp"), [("heads", 1), ("gather", 1), ("heads", 2)])
@on_ranks(4)
def test_dropout_is_replayed_and_gives_a_group_one_loss(method, tp):
    seen = []
    for recompute in ("none", "full"):
        plan = parcomp.Plan(cp=2, tp=tp, recompute=recompute, cp_attention=method)
        model = parcomp.compile(tiny("gpt2", layers=1, **GPT2_DROPOUT), plan)
        seen.append(seeded_steps(model, dist.get_rank()))
        # On the embeddings, the heads and both residuals.
        assert model.generated_code.count(f"= draw({'own=True, ' * (tp > 1)}share=True)") == 4
    compare("losses", *({"loss": losses} for losses, _ in seen))
    compare_gradients(*(grads for _, grads in seen))
    losses = from_every_rank(seen[0][0])
    assert torch.equal(losses[0], losses[1]) and torch.equal(losses[2], losses[3])
    assert len(torch.cat(losses).unique()) == 4 // tp


@slow
@pytest.mark.parametrize("method", METHODS)
@on_ranks(2)
def test_bf16(method):
    trial = Trial(tiny(), cp=2, precision="bf16", cp_attention=method)
    trial.check_in_bf16(one_batch(ragged))
    trial.check_in_bf16(one_batch(padded, where="left"))


@slow
@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(4)
def test_experts_sort_a_share_and_the_routers_loss_sees_all_tokens(tp):
    trial = Trial(tiny("mixtral"), example=EXAMPLE, cp=4 // tp, tp=tp)
    trial.train(one_batch(ragged), one_batch(ragged, 1, length=5))
    check_is_split(trial.model, "heads")
    trial.check(one_batch(lambda seed: ragged(seed) | {"output_router_logits": True}))
    assert "experts" not in account(trial.model)


@slow
@on_ranks(2)
def test_experts_in_bf16():
    trial = Trial(tiny("mixtral", num_local_experts=2), cp=2, precision="bf16")  # so that no choice can flip
    trial.check_in_bf16(one_batch(ragged))
    assert "kernels.grouped_linear(" in trial.model.generated_code
    check_is_split(trial.model, "heads")


@slow
@on_ranks(2)
def test_lora():
    trial = Trial(with_lora(tiny()), example=EXAMPLE, cp=2)
    trial.check(one_batch(ragged))
    check_is_split(trial.model, "heads")


@slow
@pytest.mark.filterwarnings("ignore:parcomp runs this model's own")
@pytest.mark.parametrize("name", [name for name in ZOO if name != "ResNet"])
@on_ranks(2)
def test_the_models_of_the_docs_match_one_process(name):
    entry = ZOO[name]
    trial = Trial(entry.build(), example=entry.batch(0), cp=2)

    def step(model, data_rank):
        loss = model(**entry.batch(2 + 2 * data_rank))["loss"]
        loss.backward()
        return loss.detach()

    trial.check(step)
