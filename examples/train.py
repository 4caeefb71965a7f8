"""Pre-trains a Hugging Face causal language model on a text file, under any plan, and resumes by itself.

python examples/train.py HuggingFaceTB/SmolLM2-135M book.txt
torchrun --nproc-per-node 8 examples/train.py HuggingFaceTB/SmolLM2-135M book.txt --plan examples/plan.toml

Run it again after a crash, with any number of ranks and any plan, and it goes on from its last checkpoint.
"""

import argparse
import random
import sys
from pathlib import Path

import torch
from configured import causal_lm
from loop import FIRST_RANK, console, leave, mean_over_ranks
from torch import Tensor, nn
from transformers import AutoTokenizer

import parcomp

#: For a plan that declares no sizes.
BATCH, LENGTH = 2, 256


class InputError(Exception):
    """Something on the command line cannot be used."""


class Passages:
    """Random passages of a text. Its position counts those of all ranks, so it resumes on any number."""

    def __init__(self, tokens: Tensor, batch: int, length: int, rank: int = 0, size: int = 1) -> None:
        self.passages, self.batch, self.rank, self.size = tokens.unfold(0, length, 1), batch, rank, size
        self.position = 0

    def __next__(self) -> dict[str, Tensor]:
        first = self.position + self.rank * self.batch
        self.position += self.size * self.batch
        starts = [random.Random(n).randrange(len(self.passages)) for n in range(first, first + self.batch)]
        return {"input_ids": self.passages[starts], "labels": self.passages[starts]}

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def train(model: nn.Module, data: Passages, args: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=max(1, args.steps // 10))
    state = {"model": model, "optimizer": optimizer, "scheduler": warm_up, "data": data, "step": 0}
    if checkpoint := parcomp.latest(args.out):
        parcomp.load(checkpoint, state)
        console.print(f"Resumed from {checkpoint}")

    saving = None
    for step in range(state["step"] + 1, args.steps + 1):
        micro_batches = [next(data) for _ in range(model.plan.accumulate)]
        items = model.num_items(micro_batches)
        total = 0.0
        for batch in micro_batches:
            loss = model(**batch, num_items_in_batch=items).loss
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        state["step"] = step

        console.print(f"step {step:5d}   loss {mean_over_ranks(total):.4f}   gradient norm {norm.item():.2f}")
        if step % args.save_every == 0 or step == args.steps:
            saving = parcomp.save(args.out / f"step-{step}", state, keep=args.keep, background=True)
    if saving:
        saving.wait()


def run(args: argparse.Namespace) -> None:
    if min(args.steps, args.save_every, args.keep) < 1 or not args.lr > 0:
        raise InputError("--steps, --save-every, --keep and --lr must be positive")
    plan = parcomp.Plan.load(args.plan) if args.plan else parcomp.Plan()
    batch, length = plan.batch or BATCH, plan.seq_len or LENGTH
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {args.text} as UTF-8 text: {error}") from error
    try:
        with torch.device("meta"):  # No rank ever holds the whole model.
            model = causal_lm(args.model, args.trust_remote_code, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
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

    torch.manual_seed(0)
    model = parcomp.compile(model.train(), plan, weights=args.model if args.pretrained else None, seed=0)
    batch = model.plan.batch or batch  # the planner's, where the plan gives global_tokens
    console.print(
        f"{model.num_parameters():,} parameters, {len(tokens):,} tokens of text; a step takes "
        f"{model.data_size} data ranks x {model.plan.accumulate} calls x {batch} x {length} tokens."
    )
    train(model, Passages(tokens, batch, length, model.data_rank, model.data_size), args)

    model.save_pretrained(args.out / "model")
    if FIRST_RANK:
        tokenizer.save_pretrained(args.out / "model")
    console.print(f"transformers loads the result from {args.out / 'model'}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face model id, or a folder with a config and a tokenizer")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="a plan file; by default, shard over all ranks"
    )
    parser.add_argument("--pretrained", action="store_true", help="start from the model's weights")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, help="by default 3e-4, or 2e-5 with --pretrained")
    parser.add_argument("--out", type=Path, default=Path("runs/train"), help="folder for checkpoints")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--keep", type=int, default=2, help="how many checkpoints stay")
    args = parser.parse_args()
    if args.lr is None:
        args.lr = 2e-5 if args.pretrained else 3e-4
    try:
        run(args)
    except (InputError, parcomp.ParcompError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    leave()


if __name__ == "__main__":
    main()
