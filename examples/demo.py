"""Trains a small Llama from scratch on Python's manual, sharded over all ranks. `make demo` runs it."""

import argparse
from pathlib import Path

import torch
from loop import FIRST_RANK, console, leave, train
from text import byte_tokens, python_manual, windows
from transformers import LlamaConfig, LlamaForCausalLM

import parcomp

BATCH, LENGTH = 8, 128
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="folder for the generated code")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    with torch.device("meta"):  # No rank ever holds the whole model.
        model = LlamaForCausalLM(CONFIG)
    model = parcomp.compile(model, parcomp.Plan(batch=BATCH, seq_len=LENGTH), seed=0)
    console.print(
        f"A Llama of {model.num_parameters():,} parameters, "
        f"sharded {model.plan.shard} ways, computing in {model.plan.precision}."
    )

    batches = windows(byte_tokens(python_manual()), BATCH, LENGTH, model.data_rank, model.data_size)
    losses = train(model, batches, args.steps, lr=3e-3)

    if FIRST_RANK:
        args.out.mkdir(parents=True, exist_ok=True)
        code = args.out / "generated.py"
        code.write_text(model.generated_code, encoding="utf-8")
        console.print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
        console.print(f"The program that ran, as parcomp wrote it, is in {code}")
    leave()


if __name__ == "__main__":
    main()
