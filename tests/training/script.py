"""A user's script: it starts no process group and ends none, and checks itself against the oracle."""

import os

import torch

import parcomp
from tests.models import ragged, tiny
from tests.oracle import ADAMW, Oracle, clip_and_step, compare, one_batch, weights


def main():
    model = parcomp.compile(tiny())
    assert (model.data_rank, model.data_size) == (int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
    oracle = Oracle(tiny(), model.data_size)
    ours, theirs = (torch.optim.AdamW(m.parameters(), **ADAMW, fused=True) for m in (model, oracle.model))
    for seed in range(2):
        one_batch(ragged, seed)(model, model.data_rank)
        oracle.run(one_batch(ragged, seed))
        compare(
            "clipping", {"norm": clip_and_step(model, ours)}, {"norm": clip_and_step(oracle.model, theirs)}
        )
        ours.zero_grad()
        theirs.zero_grad()
    compare("weights", weights(model), weights(oracle.model))
    print(f"rank {model.data_rank} of {model.data_size} matches\n", end="", flush=True)


if __name__ == "__main__":
    main()
