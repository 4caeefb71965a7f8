"""Fine-tunes a pretrained model in fp32 under parcomp, and checks each loss against the unmodified model's.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.finetune

Each rank trains on its own rows of Python's manual. Rank 0 then repeats the run alone, on the whole batches.
"""

import argparse
import sys
from itertools import islice

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import parcomp
from benchmarks.curves import follows, loss_curve
from examples.text import python_manual, windows

BATCH, LENGTH = 1, 128
# Large for fine-tuning, so that ten steps move the loss by far more than the bound.
LEARNING_RATE = 1e-4
BOUND = 1e-4


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="torchrun --nproc-per-node 2 -m benchmarks.finetune", description=__doc__
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a model id or folder")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    def pretrained() -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(python_manual(), verbose=False)["input_ids"])
    model = parcomp.compile(pretrained(), parcomp.Plan(precision="fp32"))
    rank, size = model.data_rank, model.data_size
    losses = loss_curve(
        model, list(islice(windows(tokens, BATCH, LENGTH, rank, size), args.steps)), LEARNING_RATE
    )
    if size > 1:
        dist.all_reduce(losses)
    if rank > 0:
        return 0

    print(
        f"{args.model}, sharded {model.plan.shard} ways, {size * BATCH} x {LENGTH} tokens a step", flush=True
    )
    whole = [rows.to(losses.device) for rows in islice(windows(tokens, size * BATCH, LENGTH), args.steps)]
    reference = loss_curve(pretrained().to(losses.device), whole, LEARNING_RATE)
    spans = [(step, step + 1, BOUND) for step in range(args.steps)]
    return 0 if follows((losses / size).tolist(), reference.tolist(), "unmodified", spans) else 1


if __name__ == "__main__":
    sys.exit(main())
