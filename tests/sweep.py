"""Compares every causal language model that transformers has with the oracle. It is too slow for CI.

python -m tests.sweep [--shard N] [--tp N] [--only llama,opt] [--json FILE] [--one-trace]
"""

import argparse
import gc
import json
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import parcomp
from parcomp.verify.shrink import shrink
from tests.models import IGNORED, randomise, tokens
from tests.oracle import Mismatch, Oracle, Trial, flatten, gradients
from tests.ranks import Ranks

MATCH, REFUSED, CRASHED, WRONG, NOT_RUNNABLE = OUTCOMES = (
    *("match", "refused", "crashed", "SILENTLY WRONG", "not runnable"),
)
MOST_PARAMETERS = 20_000_000
TIMEOUT = 180.0

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}

# For configs whose defaults make no working model, or leave out the kind of layer that the family is for.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [9]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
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
    "xmod": {"default_language": "en_XX"},
}
# Set after shrinking.
TINY_OVERRIDES = {}


class NotRunnableError(Exception):
    """The unmodified model cannot be built or run from a tiny config."""


def build(family):
    config = shrink(CONFIG_MAPPING[family](**OVERRIDES.get(family, {})))
    config.update(TINY_OVERRIDES.get(family, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it has {count:,} parameters")
    torch.manual_seed(0)
    return randomise(AutoModelForCausalLM.from_config(config, dtype=torch.float32)).train()


def unpadded(data_rank):
    return tokens(data_rank, rows=3, length=11 + 2 * (data_rank % 2))


def masked_by_ones(data_rank):
    batch = unpadded(data_rank)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def padded(data_rank):
    batch = tokens(10 + data_rank, rows=5, length=15 - 2 * (data_rank % 2))
    mask = torch.ones_like(batch["input_ids"])
    mask[1, -3:] = mask[2, :2] = mask[3, -1:] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, IGNORED)}


def step_on(make):
    def step(model, data_rank):
        loss = model(**make(data_rank)).loss
        loss.backward()
        return loss.detach()

    return step


def check_runs(model):
    oracle = Oracle(model, 1)
    results = [[oracle.run(step_on(make)) for make in (unpadded, padded)], gradients(oracle.model)]
    if not all(x.isfinite().all() for x in flatten(results).values() if x is not None):
        raise ValueError("its loss or a gradient is not finite")


def try_family(family, plan, one_trace):
    """Runs on every rank."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        model = build(family)
        check_runs(model)
    except Exception as error:
        raise NotRunnableError(summary(error)) from error
    gc.freeze()  # Tracing makes many objects, and each collection would go through all of transformers again.
    trial = Trial(model, example=padded(0) if one_trace else None, **plan)
    for make in (masked_by_ones if one_trace else unpadded, padded):
        trial.check(step_on(make))


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def judge(ranks, family, plan, one_trace):
    start = time.monotonic()
    outcome, cause, details = MATCH, "", ""
    try:
        ranks.run(plan["shard"] * plan.get("tp", 1), try_family, family, plan, one_trace)
    except Exception as error:
        known = {NotRunnableError: NOT_RUNNABLE, Mismatch: WRONG, parcomp.ParcompError: REFUSED}
        outcome = next((name for kind, name in known.items() if isinstance(error, kind)), CRASHED)
        cause = summary(error) if outcome == CRASHED else str(error)
        details = "".join(traceback.format_exception_only(error))
    return {
        "outcome": outcome,
        "cause": cause,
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
    for outcome in OUTCOMES[1:]:
        for kind, families in sorted(groups[outcome].items(), key=lambda entry: -len(entry[1])):
            lines.append(f"| {outcome} | {kind} | {', '.join(families)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__.partition("\n")[0])
    parser.add_argument("--shard", type=int, default=1)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument(
        "--only", help="model types, with commas between; they run again even if FILE has them"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="keeps the results, and resumes from them")
    parser.add_argument(
        "--one-trace", action="store_true", help="give the unpadded batch a mask too, which halves the time"
    )
    options = parser.parse_args()
    plan = {"shard": options.shard} | ({"tp": options.tp} if options.tp != 1 else {})
    title = f"torch {torch.__version__}, transformers {transformers.__version__}, "
    title += ", ".join(f"{field}={value}" for field, value in plan.items())
    title += ", always with a mask" if options.one_trace else ""

    results = {}
    if options.json and options.json.exists():
        saved = json.loads(options.json.read_text())
        if saved["title"] != title:
            parser.error(f"{options.json} holds results for {saved['title']}. Name another file.")
        results = saved["results"]
    families = [family for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if family not in results]
    if options.only:
        families = options.only.split(",")
        if unknown := [family for family in families if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
            parser.error(f"transformers has no causal language model of type {', '.join(unknown)}")

    with Ranks(timeout=TIMEOUT) as ranks:
        for family in families:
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
