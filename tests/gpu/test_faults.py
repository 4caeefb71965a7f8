"""Faults under NCCL, whose collectives the host does not wait for, and on a GPU that runs out of memory."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.runtime import watchdog
from tests.faults.growth import check_no_growth
from tests.faults.processes import Pair
from tests.faults.small import Small, batch, compiled, step
from tests.oracle import Trial
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

FAULTS = ("skip", "stall", "die", "raise")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has no such limit or stream")


@pytest.fixture(scope="module")
def pairs(request, tmp_path_factory):
    """They import side by side, and none touches the card before its test."""
    backend = "gloo" if request.config.getoption("--dry-run-gpu") else "nccl"
    with contextlib.ExitStack() as stack:
        yield {fault: Pair(stack, backend, fault, tmp_path_factory.mktemp(fault)) for fault in FAULTS}


@pytest.mark.parametrize("fault", FAULTS)
def test_rank_0_exits_and_says_why(pairs, fault):
    pairs[fault].check(90 if torch.cuda.is_available() else 400)


@needs_a_gpu
@on_ranks(2, pool="gpu_ranks")
def test_the_host_runs_a_whole_step_ahead_of_a_device_that_is_held_back():
    model = compiled(shard=2, precision="fp32", kernels="torch")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(arguments):
        model(*arguments).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # Sizes alternate, so that no step records CUDA graphs, which waits for the device.
    batches = [[x.cuda() for x in batch(0, rows)] for rows in (4, 3, 4, 3, 4)]
    for arguments in batches[:-1]:
        torch.cuda._sleep(200_000_000)  # So the allocators already hold what a host that is ahead needs.
        train(arguments)
    dist.barrier()
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    train(batches[-1])
    journal = watchdog.current().journal
    assert not slept.query() and journal.oldest().where.startswith("at the start of call 5")
    torch.cuda.synchronize()
    assert journal.oldest() is None


@contextlib.contextmanager
def running_out(spare):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError) as caught:
            yield caught
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    pattern = r"(?s)CUDA out of memory.*predicted a peak of .*Tensors held .* when it ran out.*To make it fit"
    assert re.search(pattern, str(caught.value)), caught.value


@needs_a_gpu
@on_ranks(2, pool="gpu_ranks")
def test_ranks_that_run_out_of_memory_together_say_so_and_go_on():
    trial = Trial(Small(), example=batch(0), shard=2, precision="fp32")
    trial.check(step())
    with running_out(spare=2**26):  # The inputs fit. A layer keeps over 128 MiB.
        step(rows=2**13, length=64)(trial.model, trial.rank)
    trial.check(step(1))


@needs_a_gpu
@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(1, pool="gpu_ranks")
def test_an_optimizer_whose_state_does_not_fit_says_so(kind):
    model = parcomp.compile(torch.nn.Sequential(torch.nn.Linear(8192, 8192)))
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    model(torch.ones(2, 8192, device="cuda")).sum().backward()
    with running_out(spare=2**26) as caught:  # Each of its two moments takes 256 MiB.
        optimizer.step()
    assert "for the last training call" in str(caught.value)


@on_ranks(1, pool="gpu_ranks")
def test_memory_does_not_grow_over_a_thousand_steps():
    check_no_growth(1000, 200)
