"""Fine-tunes a causal language model on a text file with parcomp.Trainer. Run it again to resume.

python examples/trainer.py HuggingFaceTB/SmolLM2-135M book.txt --out run
torchrun --nproc-per-node 8 examples/trainer.py MODEL book.txt --out run --plan examples/plan.toml
"""

import argparse
import sys
from pathlib import Path

import torch
from configured import causal_lm
from loop import leave
from transformers import AutoTokenizer, TrainingArguments, default_data_collator

import parcomp

#: For a plan that declares no sizes.
BATCH, LENGTH = 2, 256


def run(args: argparse.Namespace) -> None:
    plan = parcomp.Plan.load(args.plan) if args.plan else parcomp.Plan()
    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False)["input_ids"])
    length = plan.seq_len or LENGTH
    if len(tokens) < 2 * length:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, and two sequences take {2 * length}")
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]
    held_out = max(1, len(rows) // 10)

    with torch.device("meta"):
        model = causal_lm(args.model, args.trust_remote_code)
    settings = TrainingArguments(
        str(args.out),
        per_device_train_batch_size=plan.batch or BATCH,
        per_device_eval_batch_size=plan.batch or BATCH,
        gradient_accumulation_steps=plan.accumulate,
        max_steps=args.steps,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        logging_steps=max(1, args.every // 5),
        eval_strategy="steps",
        eval_steps=args.every,
        save_steps=args.every,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = parcomp.Trainer(
        model,
        settings,
        plan=plan,
        weights=args.model,
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        data_collator=default_data_collator,
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=parcomp.latest(args.out))
    trainer.save_model(str(args.out / "model"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face model id, or a folder with a model and its tokenizer")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--out", type=Path, required=True, help="for checkpoints, and the best model in model/"
    )
    parser.add_argument("--plan", type=Path, metavar="FILE", help="by default, shard over all ranks")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=25, help="steps between evaluations and checkpoints")
    parser.add_argument("--lr", type=float, default=2e-5)
    try:
        run(parser.parse_args())
    except (OSError, ValueError, parcomp.ParcompError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    leave()


if __name__ == "__main__":
    main()
