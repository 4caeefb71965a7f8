"""A user's training script, in which something goes wrong. `python -m tests.faults.job FAULT FOLDER`

It starts no process group and catches nothing. Each rank marks in the folder how far it has come.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import parcomp
from tests.faults.small import Small, batch, before_unit, compiled, set_timeout

STEPS = 6


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def die():
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # So the others are in the first collective that it has not issued.
    os.kill(os.getpid(), signal.SIGKILL)


def stall():
    time.sleep(600)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def suffer(fault, folder):
    """Rank 1 has the fault in the second step. No rank may then report a finished one."""
    model = compiled(shard=2, batch=4, seq_len=8, prefetch=1, keep_gathered=1)
    optimizer, rank = optimizer_of(model), model.data_rank
    inside = {"die": die, "stall": stall, "raise": run_out_of_memory}
    for step in range(10**6 if fault == "none" else STEPS):
        is_hit = (rank, step) == (1, 1)
        if step == 1 and (fault == "stall" or torch.cuda.is_available()):
            set_timeout(3 if fault in ("stall", "die") else 60)
        if is_hit and fault == "leave":
            return
        with before_unit(2 if is_hit and fault in inside else -1, inside.get(fault)):
            loss = model(*batch(step + 10 * rank, rows=5 if is_hit and fault == "refuse" else 4))
        if is_hit and fault == "skip":
            continue
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        (folder / f"rank-{rank}-step-{min(step, STEPS)}").write_text(f"{os.getpid()} {norm.item()}")


def resume(folder):
    """The last rank dies once, in the fourth step. Checkpoints are taken after every second."""
    model = parcomp.compile(Small(), parcomp.Plan(shard=2), example=batch(0), timeout=300)
    state = {"model": model, "optimizer": (optimizer := optimizer_of(model)), "step": 0}
    if path := parcomp.latest(folder / "run"):
        parcomp.load(path, state)
    is_last, died = model.data_rank == model.data_size - 1, folder / "died"
    with open(folder / f"starts-{model.data_rank}", "a") as starts:
        print(state["step"], file=starts)
    for step in range(state["step"], STEPS):
        loss = model(*batch(10 * step + model.data_rank))
        if is_last and step == 3 and not died.exists():
            died.touch()
            die()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state["step"] = step + 1
        if state["step"] % 2 == 0:
            parcomp.save(folder / "run" / f"step-{state['step']}", state, keep=2)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests that run in the background ignore it.
    sys.stdin.read()  # So a test can start many at once, and let them at the device one after another.
    resume(Path(sys.argv[2])) if sys.argv[1] == "resume" else suffer(sys.argv[1], Path(sys.argv[2]))
