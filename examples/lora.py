"""Fine-tunes LoRA adapters on a text file, shows what they change, and exports them. Needs peft.

python examples/lora.py HuggingFaceTB/SmolLM2-135M book.txt --out adapter
torchrun --nproc-per-node 8 examples/lora.py MODEL book.txt --out adapter --plan examples/plan.toml
"""

import argparse
import sys
from pathlib import Path

import peft
import torch
from configured import causal_lm
from loop import console, leave, train
from text import windows
from transformers import AutoTokenizer

import parcomp

#: For a plan that declares no sizes.
BATCH, LENGTH = 2, 256


def run(args: argparse.Namespace) -> None:
    plan = parcomp.Plan.load(args.plan) if args.plan else parcomp.Plan()
    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False)["input_ids"])
    length = plan.seq_len or LENGTH
    if len(tokens) < length:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, and one sequence takes {length}")

    # Adapters first, since compile fixes the modules. No rank ever holds the whole of the base model.
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear"
    )
    with torch.device("meta"):
        base = causal_lm(args.model, args.trust_remote_code)
        model = peft.get_peft_model(base, lora)
    model = parcomp.compile(model, plan, weights=args.model, seed=0)
    trained, total = model.get_nb_trainable_parameters()
    console.print(f"Training {trained:,} of {total:,} parameters.")

    batches = windows(tokens, model.plan.batch or BATCH, length, model.data_rank, model.data_size)
    train(model, batches, args.steps, args.lr)
    model.save_pretrained(args.out)

    def continuation() -> str:
        prompt = tokens[None, :8]
        made = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)
        return repr(tokenizer.decode(made[0]))

    model.eval()
    with model.disable_adapter():
        console.print(f"before: {continuation()}")
    console.print(f"after: {continuation()}")
    console.print(f"Load it with peft.AutoPeftModelForCausalLM.from_pretrained({str(args.out)!r}).")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face model id, or a folder with a model and its tokenizer")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the adapters")
    parser.add_argument("--plan", type=Path, metavar="FILE", help="by default, shard over all ranks")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=3e-4)
    try:
        run(parser.parse_args())
    except (OSError, ValueError, parcomp.ParcompError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    leave()


if __name__ == "__main__":
    main()
