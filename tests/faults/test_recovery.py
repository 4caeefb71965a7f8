"""After an exception that every rank has at one place, the next step is right or refuses."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import parcomp
from parcomp import ParcompError
from parcomp.runtime import shortage
from tests.faults.small import VOCAB, Small, batch, before_unit, compiled, raising, step
from tests.oracle import ADAMW, Trial
from tests.ranks import on_ranks

slow = pytest.mark.slow
GIB = 2**30


@contextlib.contextmanager
def out_of_memory(count):
    error = torch.OutOfMemoryError("CUDA out of memory.")
    with before_unit(count, raising(error)), pytest.raises(torch.OutOfMemoryError) as caught:
        yield caught


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        pytest.param(1, {}, marks=slow),
        (2, {"shard": 2, "recompute": "full"}),
        pytest.param(2, {"tp": 2}, marks=slow),
        pytest.param(2, {"cp": 2}, marks=slow),
        pytest.param(2, {"shard": 2, "offload": "all"}, marks=slow),
        pytest.param(4, {"shard": 2}, marks=slow),
    ],
    ids=str,
)
@on_ranks()
def test_the_step_after_an_exception_anywhere_in_a_pass(world, plan):
    trial = Trial(Small(), example=batch(0), **plan)
    model, rank = trial.model, trial.rank
    optimizer = torch.optim.SGD(model.parameters())
    for count in range(6):  # Forward changes nothing, so even accumulation goes on.
        trial.check(step(count))
        with out_of_memory(count):
            step(7)(model, rank)
        trial.run(step(8))
        trial.check_gradients()
    for count in range(6, 10):
        trial.check(step(count))
        with out_of_memory(count):
            step(7)(model, rank)
        for refused in (optimizer.step, lambda: step(8)(model, rank)):
            with pytest.raises(ParcompError, match=r"a backward raised.*zero_grad"):
                refused()
        trial.zero_grad(set_to_none=count % 2)
        trial.run(step(8))
        trial.check_gradients()
    trial.train(step(9))


@slow
@on_ranks(2)
def test_a_token_that_is_out_of_range_on_every_rank_can_be_skipped():
    trial, (ids, targets) = Trial(Small(), example=batch(0), shard=2), batch(0)
    with pytest.raises(IndexError):
        trial.model(ids + VOCAB, targets)
    trial.check(step())


@on_ranks(2, pool="doomed")
def test_a_pipeline_refuses_to_go_on_since_a_message_may_be_under_way():
    model = compiled(pp=2)
    with out_of_memory(1) if dist.get_rank() == 0 else pytest.raises(ParcompError):
        step()(model, 0)
    with pytest.raises(ParcompError, match="rank 0 raised OutOfMemoryError"):
        step()(model, 0)


@on_ranks(2, pool="doomed")
def test_a_rank_whose_backward_fails_after_its_last_collective_cannot_rejoin():
    """It would add to a gradient that it has cleared, and the others to one that they have not."""
    model, rank = compiled(shard=2), dist.get_rank()
    loss = model(*batch(rank))
    joining = mock.patch.object(model.forward._shards, "join", side_effect=KeyboardInterrupt)
    with joining if rank else contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
        loss.backward()
    if rank:
        model.zero_grad(set_to_none=False)
    with pytest.raises(ParcompError, match=r"(?s)out of step.*rank 1 .*\(1 failed before\)"):
        step(1)(model, rank)


@on_ranks(1)
def test_an_optimizer_whose_step_raised_refuses_until_it_is_loaded(tmp_path):
    class Wrapped(torch.optim.AdamW):
        def step(self):
            return super().step()

    model = compiled()
    torch.optim.AdamW(model.parameters())  # From now on, the parent's step has hooks too.
    state = {"model": model, "optimizer": (optimizer := Wrapped(model.parameters(), **ADAMW, foreach=True))}
    step()(model, 0)
    optimizer.step()
    parcomp.save(tmp_path, state)
    with mock.patch("torch._foreach_sqrt", side_effect=torch.OutOfMemoryError), pytest.raises(RuntimeError):
        optimizer.step()
    with pytest.raises(ParcompError, match="last step raised"):
        optimizer.step()
    parcomp.load(tmp_path, state)
    optimizer.step()


@pytest.mark.parametrize("count", [2, 8], ids=["forward", "backward"])
@on_ranks(1)
def test_running_out_of_memory_gives_the_prediction_and_what_to_change(count):
    plan = parcomp.Plan(batch=4, seq_len=8, memory="1GiB")
    model = parcomp.compile(Small(), plan, example=batch(0))
    kept = model(*batch(0))
    with out_of_memory(count) as caught:
        step()(model, 0)
    first, predicted, advice = str(caught.value).splitlines()
    assert first == "CUDA out of memory."
    assert re.match(r"parcomp predicted a peak of [\d.]+ .iB for this call, at .* \(parameters ", predicted)
    assert advice.startswith("To make it fit, set live_calls=2,")
    model.zero_grad()
    kept.backward()
    with out_of_memory(count) as caught:
        step()(model, 0)
    assert "live_calls" not in str(caught.value)


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks(1)
def test_running_out_of_memory_in_the_optimizer_gives_the_prediction_once(foreach):
    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if types:
                return NotImplemented  # A sharded tensor goes first, and calls this with its local part.
            if "sqrt" in str(op):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return op(*args, **kwargs or {})

    model = compiled().eval()  # as from_pretrained leaves it
    frozen = parcomp.compile(Small().requires_grad_(False), example=batch(0))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    step()(model, 0)
    frozen(*batch(0))
    with torch.no_grad():
        model(*batch(0))
    with Full(), pytest.raises(torch.OutOfMemoryError) as caught:
        optimizer.step()
    first, predicted, advice = str(caught.value).splitlines()
    assert first == "CUDA out of memory."
    assert re.match(r"parcomp predicted a peak of .* for the last training call, .* optimizer \d", predicted)
    assert re.match(r"To make it fit, .*fused=True.*optimizer_bytes=8 .*offload='optimizer'", advice)


def test_the_advice_follows_from_what_was_used():
    predicted = shortage.Predicted({"parameters": 4 * GIB, "activations": 26 * GIB}, "backward of the head")

    def account(allocated):
        return shortage.account(
            predicted, shortage.Used(allocated * GIB, 37 * GIB, 3 * GIB), parcomp.Plan(), 1
        )

    assert "Tensors held 36.0 GiB when it ran out, of 37.0 GiB" in account(36)
    assert re.search(r"free the 6.0 GiB or more .* set memory='22.8GiB'", account(36))
    assert "free the" not in account(20) and "set memory='19.0GiB'" in account(20)
    assert "memory=" not in account(4)
