"""Fine-tunes a Hugging Face causal language model on a text file, under any plan.

python examples/train.py HuggingFaceTB/SmolLM2-135M book.txt
torchrun --nproc-per-node 8 examples/train.py HuggingFaceTB/SmolLM2-135M book.txt --plan examples/plan.toml
"""

import argparse
import sys
from pathlib import Path

import torch
from loop import FIRST_RANK, console, leave, train
from text import windows
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import parcomp

#: For a plan that declares no sizes.
BATCH, LENGTH = 2, 256


class InputError(Exception):
    """Something on the command line cannot be used."""


def run(args: argparse.Namespace) -> None:
    if args.steps < 1 or not args.lr > 0:
        raise InputError("--steps and --lr must be positive")
    plan = parcomp.Plan.load(args.plan) if args.plan else parcomp.Plan()
    batch, length = plan.batch or BATCH, plan.seq_len or LENGTH
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {args.text} as UTF-8 text: {error}") from error
    try:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {args.model} as a causal language model: {reason}") from error

    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < length:
        raise InputError(
            f"{args.text} has {len(tokens)} tokens, and one sequence takes {length}: "
            "give a longer text, or a plan with a smaller seq_len"
        )
    positions = getattr(model.config, "max_position_embeddings", length)
    if positions < length:
        raise InputError(
            f"{args.model} reads up to {positions} tokens: give a plan with at most that seq_len"
        )

    model = parcomp.compile(model.train(), plan)
    batch = model.plan.batch or batch  # the planner's, where the plan gives global_tokens
    console.print(
        f"{model.num_parameters():,} parameters, {len(tokens):,} tokens of text; a step takes "
        f"{model.data_size} data ranks x {model.plan.accumulate} calls x {batch} x {length} tokens."
    )
    train(model, windows(tokens, batch, length, model.data_rank, model.data_size), args.steps, args.lr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face model id, or a folder with a model and its tokenizer")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="a plan file; by default, shard over all ranks"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()
    if not FIRST_RANK:
        disable_progress_bar()
    try:
        run(args)
    except (InputError, parcomp.ParcompError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    leave()


if __name__ == "__main__":
    main()
