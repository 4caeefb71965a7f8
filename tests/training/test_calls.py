"""Every way of calling one compiled Llama: masks, sizes, loss scales, live calls and its outputs."""

import pytest
import torch

import parcomp
from tests.models import IGNORED, VOCAB, packed, padded, ragged, tiny, tokens, with_prompt
from tests.oracle import (
    Oracle,
    Trial,
    accumulate,
    compare,
    compare_gradients,
    gradients,
    one_batch,
    two_live_calls,
)
from tests.ranks import kept, on_ranks
from tests.training.watching import calls_to, from_every_rank, traces


def llama():
    """Compiled once for this file. No test here changes its weights."""
    if __name__ not in kept:
        kept[__name__] = Trial(tiny(), shard=2, recompute="none")
    kept[__name__].zero_grad()
    return kept[__name__]


def unlabelled(seed):
    return with_prompt(tokens(seed), [11, 11, 11])


def mean_loss(batch_of):
    def step(model, rank):
        loss = model(**batch_of(rank)).loss
        loss.backward()
        return loss

    return step


def check_against_one_call(trial, batch, losses):
    """The loss and the gradients are those of the mean of a single call on the whole global batch."""
    oracle = Oracle(tiny(), 1)
    (loss,) = oracle.run(mean_loss(lambda _: batch))
    compare_gradients(gradients(trial.model), gradients(oracle.model))
    compare("losses", {"mean": sum(from_every_rank(sum(losses))) / trial.size}, {"mean": loss})


def rows_of(batch, start, stop):
    return {name: tensor[start:stop] for name, tensor in batch.items()}


@on_ranks(2)
def test_ranks_with_6_and_30_labels_give_one_mean_over_the_global_batch():
    trial, batch = llama(), with_prompt(tokens(0, rows=6), [9, 9, 9, 0, 0, 0])
    result = trial.run(accumulate(lambda rank: [rows_of(batch, 3 * rank, 3 * rank + 3)]))
    assert result["num_items"].item() == 18
    check_against_one_call(trial, batch, result["losses"])


@pytest.mark.parametrize("pieces", [1, 2, 4])
@on_ranks(2)
def test_the_cut_into_micro_batches_does_not_change_the_gradient(pieces):
    trial, batch, size = llama(), with_prompt(tokens(0, rows=8), [0, 9, 3, 7, 1, 10, 5, 2]), 4 // pieces
    step = accumulate(lambda r: [rows_of(batch, i, i + size) for i in range(4 * r, 4 * r + 4, size)])
    check_against_one_call(trial, batch, trial.run(step)["losses"])


@on_ranks(2)
def test_without_num_items_each_rank_takes_its_own_mean():
    llama().check(mean_loss(ragged))


@on_ranks(2)
def test_num_items_may_be_a_python_number_that_changes_without_a_trace():
    trial = llama()
    trial.check(mean_loss(lambda rank: ragged(rank) | {"num_items_in_batch": 17}))
    with traces() as capture:
        trial.check(mean_loss(lambda rank: ragged(rank) | {"num_items_in_batch": 23}))
    assert capture.call_count == 0


@on_ranks(2)
def test_rank_with_no_labels_adds_zero():
    trial = llama()
    trial.check(accumulate(lambda rank: [ragged(1) if rank else unlabelled(0)]))
    # Its own mean is 0 / 0, as in the unmodified model, and that must not reach the gradients.
    trial.check(lambda model, rank: model(**ragged(1) if rank else unlabelled(0)).loss.backward())


@on_ranks(2)
def test_empty_global_batch_warns_and_gives_zero_gradients():
    model, batch = llama().model, unlabelled(0)
    with pytest.warns(Warning, match="(?i)label|token|empty"):
        items = model.num_items([batch])
    loss = model(**batch, num_items_in_batch=items).loss
    loss.backward()
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in gradients(model).values())


@pytest.mark.parametrize("where", ["none", "right", "holes", "left"])
@on_ranks(2)
def test_padded_batch_matches(where):
    llama().check(one_batch(padded, where=where))


@on_ranks(2)
def test_row_that_is_all_padding_matches():
    def batches(rank):
        batch = padded(rank, "right")
        batch["attention_mask"][1], batch["labels"][1] = 0, IGNORED
        return [batch]

    llama().check(accumulate(batches))


@on_ranks(2)
def test_packed_documents_match_and_so_do_plain_positions_after_them():
    trial = llama()
    trial.check(one_batch(packed))
    trial.check(
        accumulate(lambda rank: [tokens(rank) | {"position_ids": torch.arange(11).repeat(3, 1) + 40}])
    )


@on_ranks(2)
def test_twenty_lengths_that_differ_between_ranks_need_no_new_trace():
    trial = llama()
    trial.check(one_batch(tokens))
    sizes = [(2 + index % 4, 2 + index) for index in range(20)] + [(4, 64), (2, VOCAB)]
    with traces() as capture:
        trial.check(*(accumulate(lambda r, i=i: [tokens(i, *sizes[i - 5 * r])]) for i in range(len(sizes))))
    assert capture.call_count == 0


@on_ranks(2)
def test_one_rank_alone_can_trace_a_new_signature():
    trial = llama()
    trial.check(one_batch(tokens))
    batch = padded(0, "right") | {"position_ids": torch.arange(11)[None]}
    with traces() as capture:
        trial.check(accumulate(lambda rank: [tokens(1) if rank else batch]))
    assert capture.call_count == (0 if trial.rank else 1)


@on_ranks(2)
def test_calls_without_labels_match_down_to_one_token():
    def step(rows, length):
        def run(model, rank):
            logits = model(tokens(rank, rows, length)["input_ids"]).logits
            logits.logsumexp(-1).sum().backward()
            return logits

        return run

    # With one token the true gradients of q and k are zero, so a longer call goes with it.
    llama().check(step(3, 7), step(1, 1), step(2, 1), step(1, 5))


@pytest.mark.slow
@on_ranks(2)
def test_an_unpadded_example_leaves_no_stale_branch_for_padding_or_one_token():
    def unpadded(seed, **sizes):
        return padded(seed, "none", **sizes)

    def next_token(model, rank):
        batch = unpadded(rank, length=1)
        return model(batch["input_ids"], batch["attention_mask"]).logits.detach()

    trial = Trial(tiny(), example=unpadded(0) | {"num_items_in_batch": 1.0}, shard=2)
    for step in (one_batch(unpadded), one_batch(padded, where="left"), next_token, one_batch(unpadded, 1)):
        trial.check(step)


@on_ranks(2)
def test_two_calls_can_await_one_backward():
    llama().check(two_live_calls(lambda rank: [ragged(rank), ragged(rank + 3)]))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1,)])
@on_ranks(2)
def test_live_calls_go_backward_in_any_order_or_never(order):
    def step(model, rank):
        losses = [model(**ragged(rank + 3 * index)).loss for index in range(3)]
        for index in order:
            losses[index].backward(torch.tensor(index + 0.5))
        return losses

    trial = llama()
    trial.check(step)
    trial.check(mean_loss(ragged))


@on_ranks(2)
def test_forward_never_changes_gradients():
    def forward(model, rank):
        return model(**ragged(rank + 4)).loss

    trial = llama()
    trial.check(forward)
    trial.check(mean_loss(ragged), forward)


@on_ranks(2)
def test_gradients_zeroed_in_place_or_between_forward_and_backward_start_again():
    trial = llama()
    trial.check(mean_loss(tokens))
    trial.zero_grad(set_to_none=False)
    trial.run(mean_loss(ragged))
    trial.check_gradients()
    loss = trial.model(**ragged(trial.rank)).loss
    trial.model.zero_grad()
    loss.backward()
    trial.check_gradients()


@on_ranks(2)
def test_logits_of_a_training_call_with_labels_name_keep_logits():
    trial = llama()
    output = trial.model(**tokens(0))
    assert type(output) is type(trial.oracle.model(**tokens(0)))
    for use in (lambda x: x + 1, lambda x: x.argmax(-1), lambda x: x[0], torch.sum):
        with pytest.raises(parcomp.ParcompError, match="keep_logits"):
            use(output.logits)


@on_ranks(2)
def test_logits_are_real_under_no_grad_and_in_eval():
    def without_gradients(model, rank):
        with torch.no_grad():
            output = model(**ragged(rank))
        assert not output.loss.requires_grad
        return output.loss, output.logits

    def in_eval(model, rank):
        output = model.eval()(**ragged(rank))
        model.train()
        output.loss.backward()
        return output.loss, output.logits

    llama().check(without_gradients, in_eval)


@on_ranks(2)
def test_kept_logits_are_real_and_take_a_gradient():
    def step(model, rank):
        output = model(**ragged(rank))
        (output.loss + output.logits.square().mean()).backward()
        return output.loss, output.logits

    Trial(tiny(), shard=2, keep_logits=True).check(step)


@on_ranks(2)
def test_a_call_leaves_its_inputs_as_they_were():
    batch = padded(0, "right")
    llama().run(accumulate(lambda _: [batch]))
    compare("inputs", batch, padded(0, "right"))


@pytest.mark.parametrize("kernel", ["attention", "rms_norm", "split_rotary", "gated", "linear_cross_entropy"])
@on_ranks(2)
def test_generated_code_names_the_fused_kernels_that_run(kernel):
    trial = llama()
    with calls_to("parcomp.kernels", kernel) as function:
        one_batch(tokens)(trial.model, trial.rank)
    assert function.call_count > 0
    assert f"kernels.{kernel}(" in trial.model.generated_code
    compile(trial.model.generated_code, "generated", "exec")
