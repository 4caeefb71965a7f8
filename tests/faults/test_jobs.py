"""Whole jobs: a rank that dies or exits, Ctrl-C, and torchrun's restarts."""

import contextlib
import os
import signal

import pytest

import parcomp
from tests.faults import job
from tests.faults.processes import Pair, free_port, started
from tests.faults.small import Small, step, wait_for
from tests.oracle import Oracle, compare, weights
from tests.ranks import clean_environment

slow = pytest.mark.slow
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def on_cpus():
    return clean_environment() | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    "fault", ["die", *(pytest.param(x, marks=slow) for x in ("refuse", "raise", "stall", "skip"))]
)
def test_rank_0_exits_and_says_why(fault, tmp_path):
    with contextlib.ExitStack() as stack:
        Pair(stack, "gloo", fault, tmp_path).check(240)


@slow
def test_a_rank_that_runs_out_of_batches_is_named(tmp_path):
    arguments = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "tests.faults.job", "leave", tmp_path]
    with started(arguments, on_cpus(), tmp_path / "log") as launcher:
        assert launcher.wait(240) == 1
    log = (tmp_path / "log").read_text()
    assert "for rank 1 at the start of call 2" in log and "rank 1: has exited" in log, log


@slow
def test_ctrl_c_leaves_no_process(tmp_path):
    arguments = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "tests.faults.job", "none", tmp_path]
    with started(arguments, on_cpus(), tmp_path / "log") as launcher:
        for rank in range(2):
            wait_for(tmp_path / f"rank-{rank}-step-2")
        pids = [int((tmp_path / f"rank-{rank}-step-1").read_text().split()[0]) for rank in range(2)]
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(240) != 0
    log = (tmp_path / "log").read_text()
    assert "KeyboardInterrupt" in log and "forcefully" not in log, log  # torchrun's word for its SIGKILL
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@slow
def test_ctrl_c_on_one_rank_ends_the_other_without_a_launcher(tmp_path):
    with contextlib.ExitStack() as stack:
        processes = Pair(stack, "gloo", "none", tmp_path).processes
        for process in processes:
            process.stdin.close()
        wait_for(tmp_path / "rank-1-step-2")
        processes[1].send_signal(signal.SIGINT)
        assert [process.wait(240) for process in processes] == [1, -signal.SIGINT]
    assert "raised KeyboardInterrupt" in (tmp_path / "log-0").read_text()


@slow
@pytest.mark.timeout(1200)
def test_two_nodes_that_lose_a_rank_resume_from_the_last_checkpoint(tmp_path):
    """The recipe of docs/faults.md."""
    arguments = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    arguments += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]
    arguments += ["-m", "tests.faults.job", "resume", tmp_path]
    with contextlib.ExitStack() as stack:
        logs = [tmp_path / f"log-{node}" for node in range(2)]
        nodes = [stack.enter_context(started(arguments, on_cpus(), log)) for log in logs]
        assert [node.wait(1000) for node in nodes] == [0, 0], [log.read_text() for log in logs]
    assert [(tmp_path / f"starts-{rank}").read_text().split() for rank in range(4)] == [["0", "2"]] * 4

    oracle = Oracle(Small(), 4)
    optimizer = job.optimizer_of(oracle.model)
    for number in range(job.STEPS):
        oracle.run(step(number))
        optimizer.step()
        optimizer.zero_grad()
    state = {"model": Small(seed=1), "step": 0}
    parcomp.load(parcomp.latest(tmp_path / "run"), state, rng=False)
    assert state["step"] == job.STEPS
    compare("weights", weights(state["model"]), weights(oracle.model))
