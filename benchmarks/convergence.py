"""Trains a Llama from scratch in bf16 under parcomp and FSDP2, and checks that the losses stay together.

Both start from the same weights and see the same batches of Python's manual, a token a byte, on one device.
"""

import argparse
import sys
from itertools import islice

import torch
from transformers import LlamaForCausalLM

import parcomp
from benchmarks.cases import eager, llama
from benchmarks.curves import follows, loss_curve
from benchmarks.peers import fsdp2
from benchmarks.weights import draw_weights, empty_llama, install
from examples.text import byte_tokens, python_manual, windows
from parcomp.measure.wire import fake_world

#: Model, batch and length. The CPU's is only large enough to check this script.
SIZES = {"cuda": (llama(256, 512, 1536, 8, 8, 4), 8, 512), "cpu": (llama(256, 64, 192, 2, 4, 2), 2, 64)}
LEARNING_RATE = 3e-4
# At first only rounding separates the runs, so each step is compared. Training then amplifies it, as it does
# between any two bf16 implementations, so later steps are compared as means.
EARLY_STEPS, EARLY_BOUND = 5, 5e-3
SPAN, SPAN_BOUND = 20, 2e-2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    args = parser.parse_args()
    if args.steps < EARLY_STEPS:
        parser.error(f"--steps must be at least {EARLY_STEPS}")
    if torch.cuda.is_available() != (args.device == "cuda"):
        parser.error("--device cuda needs a GPU, and --device cpu needs none to be visible")
    device = torch.device(args.device)
    config, batch, length = SIZES[args.device]

    def fresh() -> LlamaForCausalLM:
        model = empty_llama(config)
        return install(model, draw_weights(model, device, repeat=False))

    passages = windows(byte_tokens(python_manual()), batch, length)
    batches = [tokens.to(device) for tokens in islice(passages, args.steps)]
    model = fresh()
    print(
        f"{model.num_parameters():,} parameters, {args.steps} steps of {batch} x {length} bytes", flush=True
    )
    with fake_world(1):
        reference = loss_curve(fsdp2(model, eager("none")), batches, LEARNING_RATE).tolist()
    print(f"FSDP2 went from {reference[0]:.4f} to {reference[-1]:.4f}.", flush=True)
    losses = loss_curve(parcomp.compile(fresh(), parcomp.Plan(precision="bf16")), batches, LEARNING_RATE)

    spans = [(step, step + 1, EARLY_BOUND) for step in range(EARLY_STEPS)]
    spans += [(start, min(start + SPAN, args.steps), SPAN_BOUND) for start in range(0, args.steps, SPAN)]
    return 0 if follows(losses.tolist(), reference, "FSDP2", spans) else 1


if __name__ == "__main__":
    sys.exit(main())
