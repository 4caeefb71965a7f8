"""Compares every causal language model that transformers has with the oracle. It is too slow for CI.

python -m tests.sweep [--shard N] [--tp N] [--cp N] [--only llama,opt] [--json FILE] [--one-trace]
"""

import argparse
import copy
import gc
import json
import math
import re
import sys
import time
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import parcomp
from parcomp.verify.judge import ROUNDING, TOLERANCE, fp32_allowances, norm
from parcomp.verify.shrink import shrink
from tests.models import IGNORED, randomise, tokens
from tests.oracle import Mismatch, Oracle, Trial, compare, flatten, gradients
from tests.ranks import Ranks
from tests.training.watching import percentage_split

MATCH, REFUSED, CRASHED, WRONG, NOT_RUNNABLE = OUTCOMES = (
    *("match", "refused", "crashed", "SILENTLY WRONG", "not runnable"),
)
MOST_PARAMETERS = 20_000_000
TIMEOUT = 600.0
MODELS_PER_WORKER = 50  # after which it starts anew, since its memory grows with each
# A composite config that makes the same model as its text part is left out.
FAMILIES = [family for family, name in CLASSES.items() if CLASSES.get(f"{family}_text") != name]

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}

# For configs whose defaults make no working model, or leave out the kind of layer that the family is for.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [9]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"global_config": {"num_attention_heads": 32, "num_key_value_heads": 32}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2": {"full_attn_idxs": [2]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "num_dense_layers": 1},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
}
# Set after shrinking.
TINY_OVERRIDES = {
    "kolibri1_1": {"head_dim": 32, "index_head_dim": 32, "index_compression": 2},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"]},
}
# A scan is traced step by step, which is slow, and these have one kind of layer.
TINY_OVERRIDES |= {
    family: {"num_hidden_layers": 1} for family in ("falcon_h1", "falcon_mamba", "mamba", "mamba2")
}
# It rounds its keys to four bits. From seed 0 one lies within 5e-8 of a step, and a last bit decides it.
SEEDS = {"kolibri1_1": 1}
# Their loss is not defined on text alone.
NEED_IMAGES = {"git"}
# Their decoder alone is the language model, with a label for each codebook.
CODEBOOKS = {"musicgen", "musicgen_melody"}


class NotRunnableError(Exception):
    """The unmodified model cannot be built or run from a tiny config."""


def build(family):
    config = shrink(CONFIG_MAPPING[family](**OVERRIDES.get(family, {})))
    if family in CODEBOOKS:
        config = config.decoder
        config.num_codebooks = 1
    config.update({"dtype": torch.float32} | TINY_OVERRIDES.get(family, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    make = getattr(transformers, CLASSES[family]) if family in CODEBOOKS else AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if (count := make(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it has {count:,} parameters")
    torch.manual_seed(SEEDS.get(family, 0))
    return randomise(make(config)).train()


def unpadded(data_rank):
    return tokens(data_rank, rows=3, length=9 + 2 * (data_rank % 2))


def masked_by_ones(data_rank):
    batch = unpadded(data_rank)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def padded(data_rank):
    """Over 128 tokens, so that layers are packed wherever parcomp finds that they may be."""
    batch = tokens(10 + data_rank, rows=15, length=11 - 2 * (data_rank % 2))
    mask = torch.ones_like(batch["input_ids"])
    mask[1, -3:] = mask[2, :2] = mask[3, -1:] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, IGNORED)}


def arguments(model, make, data_rank):
    batch = make(data_rank)
    if model.config.model_type in NEED_IMAGES:
        side, generator = model.config.vision_config.image_size, torch.Generator().manual_seed(data_rank)
        images = torch.randn(len(batch["labels"]), 3, side, side, generator=generator)
        batch["pixel_values"] = images.to(model.dtype)
    if model.config.model_type.removesuffix("_decoder") in CODEBOOKS:
        batch["labels"] = batch["labels"][..., None]
    return batch


def step_on(make):
    def step(model, data_rank):
        loss = model(**arguments(model, make, data_rank)).loss
        loss.backward()
        return loss.detach()

    return step


def check_runs(model):
    oracle = Oracle(model, 1)
    results = [[oracle.run(step_on(make)) for make in (unpadded, padded)], gradients(oracle.model)]
    if not all(x.isfinite().all() for x in flatten(results).values() if x is not None):
        raise ValueError("its loss or a gradient is not finite")


def try_family(family, plan, one_trace):
    """Runs on every rank. Returns a note on the match if it needs one, and the percentage that is split."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        model = build(family)
        check_runs(model)
    except Exception as error:
        raise NotRunnableError(summary(error)) from error
    gc.freeze()  # Tracing makes many objects, and each collection would go through all of transformers again.
    first = masked_by_ones if one_trace else unpadded
    needs_example = one_trace or family in NEED_IMAGES | CODEBOOKS
    trial = Trial(model, example=arguments(model, first, 0) if needs_example else None, **plan)
    note = ""
    for step in (step_on(first), step_on(padded)):
        trial.zero_grad()
        trial.run(step)
        try:
            trial.check_gradients()
        except Mismatch as mismatch:
            try:
                check_in_float64(trial, step)
            except RuntimeError:  # Some models cannot run in float64, and then nothing excuses them.
                raise mismatch from None
            note = "a small gradient that cancels is as near to float64's as the unmodified model's is"
    return note, percentage_split(trial.model) if "tp" in plan else None


def check_in_float64(trial, step):
    """A sum that nearly cancels can miss the tolerance by rounding alone. How far rounding moves each
    gradient is measured on the unmodified model, with its weights moved by their last bit.
    """

    def gradients_of(model):
        oracle = Oracle(model, len(trial.oracle.copies))
        oracle.run(step)
        return gradients(oracle.model)

    def moved(seed):
        model, generator = copy.deepcopy(trial.oracle.model), torch.Generator().manual_seed(seed)
        for weight in (parameter.data for parameter in model.parameters()):
            weight.copy_(weight.nextafter(weight * 2 * torch.randint(2, weight.shape, generator=generator)))
        return gradients_of(model)

    want = gradients(trial.oracle.model)
    exact = gradients_of(copy.deepcopy(trial.oracle.model).double())
    exact = {name: None if x is None else x.float() for name, x in exact.items()}
    samples, allowed = [moved(seed) for seed in range(8)], fp32_allowances(want)
    sizes = {name: norm(x) for name, x in exact.items() if x is not None}
    # No more than this counts as rounding, in case a last bit changes which expert a token takes.
    most = ROUNDING * norm(torch.tensor(list(sizes.values())))
    for name, size in sizes.items():
        rounding = min(2 * max(norm(sample[name] - exact[name]) for sample in samples), most)
        allowed[name] = max(allowed.get(name, TOLERANCE * size), rounding)
    compare("gradients, against float64", gradients(trial.model), exact, allowed)


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def judge(ranks, family, plan, one_trace):
    start = time.monotonic()
    outcome, cause, details, split = MATCH, "", "", None
    try:
        world = math.lcm(plan["shard"], plan.get("cp", 1)) * plan.get("tp", 1)
        (cause, split), *_ = ranks.run(world, try_family, family, plan, one_trace)
    except Exception as error:
        known = {NotRunnableError: NOT_RUNNABLE, Mismatch: WRONG, parcomp.ParcompError: REFUSED}
        outcome = next((name for kind, name in known.items() if isinstance(error, kind)), CRASHED)
        cause = summary(error) if outcome == CRASHED else str(error)
        details = "".join(traceback.format_exception_only(error))
    return {
        "outcome": outcome,
        "cause": cause,
        "split": split,
        "seconds": round(time.monotonic() - start, 1),
        "details": details,
    }


def kind_of(cause):
    """A cause's first sentence, without the names and numbers that differ from model to model."""
    cause = re.sub(r"^cannot trace (module '[^']*'|the model): ", "", cause.partition("\n")[0])
    cause = re.sub(r"(?<!\w)'[^' ]*'", "…", re.split(r"\. [A-Z]", cause)[0])
    return re.sub(r"\b\d+\b", "N", cause).removesuffix(".").replace("|", r"\|")[:160]


def report(title, results):
    groups = {outcome: defaultdict(list) for outcome in OUTCOMES}
    for family, result in results.items():
        groups[result["outcome"]][kind_of(result["cause"])].append(family)
    lines = [f"{len(results)} causal language models, {title}:", "", "| Outcome | Models |", "|---|---|"]
    lines += [f"| {outcome} | {sum(map(len, kinds.values()))} |" for outcome, kinds in groups.items()]
    lines += ["", "| Outcome | Cause | Models |", "|---|---|---|"]
    groups[MATCH].pop("", None)
    for outcome in OUTCOMES:
        for kind, families in sorted(groups[outcome].items(), key=lambda entry: -len(entry[1])):
            lines.append(f"| {outcome} | {kind} | {', '.join(families)} |")
    if splits := {family: x["split"] for family, x in results.items() if x["split"] is not None}:
        less = ", ".join(f"{family} ({split:.0f}%)" for family, split in splits.items() if split < 90)
        lines += ["", f"Under 90% of the weights are split in: {less or 'none'}."]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__.partition("\n")[0])
    parser.add_argument("--shard", type=int, default=1)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--cp", type=int, default=1)
    parser.add_argument(
        "--only", help="model types, with commas between; they run again even if FILE has them"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="keeps the results, and resumes from them")
    parser.add_argument(
        "--one-trace", action="store_true", help="give the unpadded batch a mask too, which halves the time"
    )
    options = parser.parse_args()
    plan = {"shard": options.shard} | {x: n for x, n in (("tp", options.tp), ("cp", options.cp)) if n != 1}
    title = f"torch {torch.__version__}, transformers {transformers.__version__}, "
    title += ", ".join(f"{field}={value}" for field, value in plan.items())
    title += ", always with a mask" if options.one_trace else ""

    results = {}
    if options.json and options.json.exists():
        saved = json.loads(options.json.read_text())
        if saved["title"] != title:
            parser.error(f"{options.json} holds results for {saved['title']}. Name another file.")
        results = saved["results"]
    families = [family for family in FAMILIES if family not in results]
    if options.only:
        families = options.only.split(",")
        if unknown := [family for family in families if family not in CLASSES]:
            parser.error(f"transformers has no causal language model of type {', '.join(unknown)}")

    with Ranks(timeout=TIMEOUT) as ranks:
        for index, family in enumerate(families):
            if index % MODELS_PER_WORKER == 0:
                ranks.stop()
            result = results[family] = judge(ranks, family, plan, options.one_trace)
            print(f"{family}: {result['outcome']} ({result['seconds']} s) {result['cause']}", file=sys.stderr)
            if options.json:  # replaced whole, so that an interrupted run leaves a file to resume from
                partial = options.json.with_name(options.json.name + ".partial")
                partial.write_text(json.dumps({"title": title, "results": results}, indent=1))
                partial.replace(options.json)
    print(report(title, results))
    return int(any(result["outcome"] in (WRONG, CRASHED) for result in results.values()))


if __name__ == "__main__":
    from tests import sweep  # under its own name, so that the ranks can import what they are sent

    sys.exit(sweep.main())
