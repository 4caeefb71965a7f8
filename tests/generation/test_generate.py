"""`generate` returns what the unmodified model does, whatever the other ranks are doing."""

import contextlib
import gc
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import TextIteratorStreamer, XGLMConfig, XGLMForCausalLM

import parcomp
from parcomp.dispatch import _generating, excluding_calls
from parcomp.generation.weights import WholeWeights, streamed_count
from tests import zoo
from tests.models import ragged, tiny, tokens, with_lora
from tests.oracle import Trial, one_batch
from tests.ranks import kept, on_ranks
from tests.training.watching import collectives, from_every_rank, live_bytes, traces

# Everything gathered once; the last layer and the head kept; nothing kept.
ROOMS = (None, 290_000, 0)


def prompt(data_rank):
    """Left-padded, with another number of rows and another length on each data rank."""
    ids = tokens(data_rank, rows=2 + data_rank, length=5 + 2 * data_rank)["input_ids"].clamp(min=3)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "pad_token_id": 0}


def plain(trial):
    return trial.oracle.copies[trial.rank]


def check(trial, rooms=ROOMS, **options):
    """Returns the tokens. Ranks get different lengths unless the options say otherwise."""
    options = prompt(trial.rank) | {"max_new_tokens": 3 + 2 * trial.rank} | options
    options |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(trial.rank)
    want = plain(trial).generate(**options)
    for room in rooms:
        torch.manual_seed(trial.rank)
        got = trial.model.generate(**options, gather_memory=room)
        assert torch.equal(got.sequences, want.sequences), (room, got.sequences, want.sequences)
        torch.testing.assert_close(got.logits, want.logits, atol=2e-4, rtol=1e-4)
    return want.sequences


def llama():
    """Shared by the tests that do not train it."""
    if "generating" not in kept:
        kept["generating"] = Trial(tiny(), shard=2)
    return kept["generating"]


def soon(holds):
    """gloo's thread lets go of a tensor a moment after its collective has returned."""
    deadline = time.monotonic() + 5
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


@contextlib.contextmanager
def gathering_at_most(limit):
    """Checks the bytes of gathered weights that are alive at any time, and that none outlive the block."""
    storages, empty = [], WholeWeights._empty

    def alive():
        return sum(storage.nbytes() for ref in storages if (storage := ref()) is not None)

    def counted(weights, size):
        storages.append(weakref.ref((flat := empty(weights, size)).untyped_storage()))
        assert soon(lambda: alive() <= limit), alive()
        return flat

    gc.disable()  # The weights may not wait for a collection.
    try:
        with mock.patch.object(WholeWeights, "_empty", counted):
            yield
        assert storages and soon(lambda: alive() == 0), alive()
    finally:
        gc.enable()


class Words:
    def decode(self, ids, **_):
        return "".join(f"{i} " for i in ids)


@on_ranks(2)
def test_rank_that_reaches_eos_five_tokens_early_waits_for_the_other():
    trial = llama()
    ids = prompt(trial.rank)["input_ids"][:1]
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    options |= {"no_repeat_ngram_size": 1}  # so that the third token has not come before
    free = check(trial, rooms=(), **options, eos_token_id=None)[0, ids.shape[1] :].tolist()
    end = free[2] if trial.rank == 0 else free[7]
    made = check(trial, **options, eos_token_id=end).shape[1] - ids.shape[1]
    assert from_every_rank(made) == [3, 8]


@on_ranks(2)
def test_usual_options_match():
    trial = llama()
    check(trial, do_sample=True, top_p=0.9, temperature=1.3, num_return_sequences=2)
    check(trial, num_beams=3, repetition_penalty=1.2)
    check(trial, use_cache=False, synced_gpus=False)
    check(trial, cache_implementation="static")
    # One rank makes two forwards for each token.
    ids = prompt(trial.rank)["input_ids"][:1]
    check(trial, input_ids=ids, attention_mask=None, guidance_scale=1.5 if trial.rank else None)
    with torch.inference_mode():
        check(trial)


@on_ranks(2)
def test_each_token_costs_one_position_and_the_weights_are_gathered_once():
    trial, lengths = llama(), []
    forward = nn.Embedding.forward

    def watched(module, ids):
        lengths.append(ids.shape[1])
        return forward(module, ids)

    def gathered(count, room):
        with collectives("all_reduce") as seen:
            options = {"max_new_tokens": count, "min_new_tokens": count, "gather_memory": room}
            trial.model.generate(**prompt(trial.rank), **options)
        return sum(x.nbytes for x in seen if x.numel() > 100)

    whole = 4 * trial.model.num_parameters()
    with mock.patch.object(nn.Embedding, "forward", watched):
        assert gathered(4, None) == whole
    assert lengths == [5 + 2 * trial.rank, 1, 1, 1]
    assert gathered(4, 0) == 4 * whole
    assert whole < gathered(4, ROOMS[1]) < 3 * whole
    # The rank with the least room decides, and the one with the most tokens is served to the end.
    assert gathered(2 + 3 * trial.rank, None if trial.rank else 0) == 5 * whole


@pytest.mark.slow
@on_ranks(2)
def test_model_that_exceeds_the_plans_memory_stays_within_it():
    model = tiny(layers=8)
    whole, layer = 4 * model.num_parameters(), 4 * sum(p.numel() for p in model.model.layers[0].parameters())
    # The slices with their gradients and moments take twice `whole`, and training takes five layers more.
    trial = Trial(model, shard=2, memory=2 * whole + 5 * layer, recompute="full", offload="none")
    with gathering_at_most(5 * layer * 2 / 3):
        check(trial, rooms=[None])
    with gathering_at_most(layer):
        check(trial, rooms=[0])


@on_ranks(2)
def test_streamer_in_a_thread_of_one_rank():
    trial = llama()
    options = {"inputs": prompt(trial.rank)["input_ids"][:1], "max_new_tokens": 4, "pad_token_id": 0}
    streamer = TextIteratorStreamer(Words(), timeout=60)
    mine = {"streamer": streamer} if trial.rank == 0 else {}
    thread = threading.Thread(target=trial.model.generate, kwargs=options | mine | {"gather_memory": 0})
    thread.start()
    text = "".join(streamer) if mine else None
    thread.join()
    assert not mine or text == Words().decode(plain(trial).generate(**options)[0].tolist())

    # Its reader is released when another rank fails.
    streamer = TextIteratorStreamer(Words(), timeout=5)
    with pytest.raises(parcomp.PlanError):
        trial.model.generate(**options | ({"streamer": streamer} if mine else {"gather_memory": -1}))
    assert not mine or "".join(streamer) == ""


@on_ranks(2)
def test_streamer_ends_once_the_model_can_be_called_again():
    trial, ends = llama(), []

    class Streamer:
        def put(self, ids):
            pass

        def end(self):
            ends.append(_generating.locked())

    options = {"inputs": prompt(trial.rank)["input_ids"][:1], "max_new_tokens": 2, "pad_token_id": 0}
    trial.model.generate(**options, streamer=Streamer())
    with excluding_calls(), pytest.raises(parcomp.ParcompError, match="while generate was running"):
        trial.model.generate(**options, streamer=Streamer())
    assert ends == [False, True]


@on_ranks(2)
def test_finished_rank_never_waits_in_one_collective_for_all_of_anothers_tokens():
    """NCCL's watchdog would end the job."""
    trial, count = llama(), 8

    def slow(ids, scores):
        time.sleep(0.02)
        return scores

    def collectives_of(tokens):
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "logits_processor": [slow]}
        with mock.patch("parcomp.generation.weights._LONGEST_SILENCE_S", 0.01):
            with collectives("all_reduce") as seen:
                trial.model.generate(**prompt(trial.rank), **options)
            check(trial)
        return len(seen)

    assert collectives_of(1 + count * trial.rank) >= collectives_of(1) + count // 2


@on_ranks(2)
def test_failure_of_one_rank_is_raised_on_all_and_keeps_no_memory():
    trial, rank = llama(), dist.get_rank()
    model, length = trial.model, prompt(rank)["input_ids"].shape[1]

    def after(count, action):
        def process(ids, scores):
            return action() if ids.shape[1] == length + count else scores

        return {"logits_processor": [process], "max_new_tokens": 5}

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    faults = [
        (after(0, lambda: 1 / 0), ZeroDivisionError, "division"),
        (after(4, lambda: 1 / 0), ZeroDivisionError, "division"),  # once the other has finished
        (after(1, lambda: model(**tokens(0))), parcomp.ParcompError, "while generate was running"),
        (after(1, lambda: model.generate(**prompt(0))), parcomp.ParcompError, "while generate was running"),
        ({"max_nwe_tokens": 3}, ValueError, "max_nwe_tokens"),
        ({"input_ids": torch.full((3, length), 1000)}, IndexError, "out of range"),
        ({"gather_memory": "plenty"}, parcomp.PlanError, "not a size"),
        ({"assistant_model": model}, parcomp.ParcompError, "assistant_model is compiled"),
    ]
    before, errors = live_bytes(), []
    for room in (None, 0):
        options = prompt(rank) | {"max_new_tokens": 3, "gather_memory": room}
        for fault, kind, text in faults:
            with pytest.raises(kind if rank else parcomp.ParcompError, match=text) as error:
                model.generate(**options | (fault if rank else {}))
            assert rank or "generate failed on rank 1" in str(error.value)
            errors += [error] if room is None else []
        with (
            mock.patch.object(WholeWeights, "_empty", out_of_memory if rank else WholeWeights._empty),
            pytest.raises(Exception, match="no room"),
        ):
            model.generate(**options)
    # The tracebacks that are still held have activations in them, and no weights.
    assert live_bytes() - before < 4 * model.num_parameters()
    check(trial)


@on_ranks(2)
def test_call_on_one_rank_alone_names_the_others():
    trial = llama()
    if dist.get_rank() == 0:
        with pytest.raises(parcomp.ParcompError, match="rank 1 did not call generate"):
            trial.model.generate(**prompt(0), timeout=0.2)
    dist.barrier()
    check(trial, rooms=[None])


@on_ranks(2)
def test_lora_trains_generates_with_the_current_weights_and_trains_on():
    model = with_lora(tiny(layers=1))
    model.gradient_checkpointing_enable()
    trial = Trial(model, shard=2)
    trial.oracle.copies[trial.rank].gradient_checkpointing_disable()
    first = check(trial, rooms=[None], max_new_tokens=9)
    trial.train(
        one_batch(ragged), one_batch(ragged, 1), optimizer=lambda m: torch.optim.SGD(m.parameters(), 2)
    )
    before = live_bytes()
    with gathering_at_most(4 * model.num_parameters()):
        model.generate(**prompt(trial.rank), max_new_tokens=2)
    assert soon(lambda: live_bytes() <= before)
    assert not torch.equal(check(trial, max_new_tokens=9), first)
    with model.disable_adapter(), plain(trial).disable_adapter():
        base = check(trial, rooms=[0])
    assert not torch.equal(base, check(trial, rooms=()))
    inner = model.get_base_model().generate(**prompt(trial.rank), max_new_tokens=3 + 2 * trial.rank)
    assert torch.equal(inner, check(trial, rooms=()))


@pytest.mark.slow
@on_ranks(2)
def test_generation_between_a_call_and_its_backward_changes_nothing():
    trial = llama()

    def step(model, rank):
        loss = model(**tokens(rank)).loss
        for room in ROOMS if model is trial.model else ():
            model.generate(**prompt(rank), max_new_tokens=2, gather_memory=room, output_hidden_states=True)
        loss.backward()
        return loss

    trial.check(lambda model, rank: model(**tokens(rank)).loss.backward())
    with traces() as capture:
        trial.check(step, step)
    assert capture.call_count == 0


@pytest.mark.slow
@pytest.mark.parametrize("degree", ["tp", "cp"])
@on_ranks(4)
def test_ranks_with_one_data_rank_return_the_same_tokens(degree):
    # A tied head, a vocabulary that no degree divides, and a KV head that both ranks hold.
    trial = Trial(tiny(tie_word_embeddings=True, num_key_value_heads=1), shard=2, **{degree: 2})
    model, rank = trial.model, dist.get_rank()
    check(trial)
    check(trial, rooms=[0], num_beams=2)

    options = prompt(trial.rank) | {"max_new_tokens": 6, "do_sample": True}
    torch.manual_seed(rank - rank % 2)
    want = plain(trial).generate(**options)
    seen = []
    torch.manual_seed(rank)
    got = model.generate(
        **options, stopping_criteria=[lambda ids, _, **__: seen.append(ids) or ids[:, 0] < 0]
    )
    assert torch.equal(got, want) and torch.equal(seen[-1], want)

    # As `max_time` may, this stops the ranks of one group at different tokens.
    stop = [lambda ids, _, **__: torch.full([len(ids)], rank == 1)]
    options = prompt(trial.rank) | {
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    got, want = model.generate(**options, stopping_criteria=stop), plain(trial).generate(**options)
    assert torch.equal(got.sequences, want.sequences) and len(got.scores) == 4

    with pytest.raises(parcomp.ParcompError, match=r"ranks 2 and 3 share a data_rank.*input_ids"):
        model.generate(**prompt(0 if rank < 3 else 1), max_new_tokens=2)


@pytest.mark.slow
@on_ranks(2)
def test_encoder_decoder_matches():
    torch.manual_seed(0)
    trial = Trial(zoo.t5().eval(), shard=2)
    check(trial, rooms=(None, 0), min_new_tokens=3)
    check(trial, rooms=[0], num_beams=2)


PLANS = {
    "one rank": (1, "llama", {}),
    "replicas": (2, "llama", {"shard": 1}),
    "replicas of shards": (4, "gpt2", {"shard": 2}),
    "three shards": (3, "mixtral", {"shard": 3}),
    "masters on the host": (2, "gemma2", {"shard": 2, "offload": "all"}),
    "fused qkv under tp": (2, "phi3", {"shard": 1, "tp": 2}),
    "hierarchical": (4, "qwen3", {"shard": 4, "collectives": "hierarchical", "nodes": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("world", "family", "plan"), PLANS.values(), ids=PLANS)
@on_ranks()
def test_plans_and_families_match_after_a_step(world, family, plan):
    trial = Trial(tiny(family), **plan)
    trial.train(one_batch(ragged))
    check(trial)
    check(trial, rooms=[0], do_sample=True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@on_ranks(2)
def test_low_precision_generates_in_bf16_with_buffers_as_they_are(precision):
    trial = Trial(tiny(), shard=2, precision=precision)
    for parameter in trial.oracle.model.parameters():
        parameter.data = parameter.data.bfloat16()
    check(trial)
    embedded = torch.randn(1, 4, 64)
    want = plain(trial).generate(inputs_embeds=embedded.bfloat16(), max_new_tokens=3)
    assert torch.equal(trial.model.generate(inputs_embeds=embedded, max_new_tokens=3), want)


@pytest.mark.slow
@on_ranks(2)
def test_table_in_fp32_meets_weights_in_bf16_as_it_does_in_training():
    torch.manual_seed(0)
    config = XGLMConfig(vocab_size=127, d_model=32, num_layers=1, attention_heads=2, ffn_dim=32)
    model = parcomp.compile(XGLMForCausalLM(config).eval(), parcomp.Plan(shard=2, precision="bf16"))
    ids = prompt(0)["input_ids"][:1]
    with torch.no_grad():
        want = model(ids).logits[:, -1].float()
    for room in (None, 0):
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        got = model.generate(ids, **options, gather_memory=room).logits[0]
        torch.testing.assert_close(got, want, atol=2**-7 * want.abs().max().item(), rtol=0)


@pytest.mark.slow
@on_ranks(2)
def test_model_inside_a_plain_module_and_a_plain_assistant():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm, self.value = tiny(), nn.Linear(127, 1)

        def forward(self, ids):
            return self.value(self.lm(ids).logits)

        def generate(self, ids, **options):
            return self.lm.generate(ids, max_new_tokens=4 + dist.get_rank(), **options)

    trial, ids = Trial(Wrapper(), shard=2), prompt(dist.get_rank())["input_ids"][:1]
    want = plain(trial).generate(ids)
    assert torch.equal(trial.model.generate(ids), want)
    assert torch.equal(trial.model.generate(ids, assistant_model=tiny(seed=1), gather_memory=0), want)


def test_last_units_stay_where_a_streamed_one_still_fits_beside_them():
    sizes = [50, 10, 10, 30]
    assert [streamed_count(sizes, room) for room in (100, 99, 89, 79, 0)] == [0, 2, 3, 4, 4]
