"""Sets what `search` finds beside what AWS found by sweeping: python -m benchmarks.choices FOLDER.

Both are priced by the cost model, on p4d, with parcomp's kernels and gradients reduced in bf16. AWS's side
has its shard, tp and offload, every layer recomputed, and one call a step. Its other fields are the
planner's best, so that only AWS's choices count against it.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.published.runs import rows
from parcomp import ParcompError, Plan
from parcomp.cli.studies import study_model
from parcomp.cli.terminal import quietly
from parcomp.plan.budgets import spelled_size
from parcomp.plan.machine import Machine
from parcomp.planner.outcome import Outcome
from parcomp.planner.search import best
from parcomp.planner.study import Study

COMMON = Plan(cluster="p4d", seq_len=4096, reduce="bf16")
AWS = replace(COMMON, recompute="full", offload="none")
# AWS's, for its SageMaker model parallel library.
REFERENCES = {
    "llama2-7b": replace(AWS, nodes=1, shard=8, batch=4),
    "llama2-70b": replace(AWS, nodes=32, shard=256, batch=2),
    "gpt3-175b": replace(AWS, nodes=64, shard=128, tp=4, batch=6, offload="activations"),
}
_COLUMNS = "Model|Nodes|AWS's choice|Memory|Tokens/s/GPU|Found by search|Memory|Tokens/s/GPU|Ratio"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.choices", description=__doc__)
    parser.add_argument("folder", type=Path, help="of the measurements: see docs/cost-model.md")
    parser.add_argument("--model", action="append", help="only this one; may be repeated")
    options = parser.parse_args()
    try:
        table = [row for row in rows(options.folder / "smp-p4d.csv") if row["table"] == "scaling"]
    except ParcompError as error:
        parser.error(str(error))
    known = list(dict.fromkeys([*(row["model"] for row in table), *REFERENCES]))
    if not table or not set(options.model or ()) <= set(known):
        parser.error(f"there are {len(table)} scaling rows, and the models are {', '.join(known)}")
    transformers.logging.set_verbosity_error()
    _line(*_COLUMNS.split("|"))
    _line(*["---"] * len(_COLUMNS.split("|")))
    holds, references = True, {}
    for model in options.model or known:
        with quietly():
            study = study_model(model, replace(COMMON, batch=2)).study
        for row in (row for row in table if row["model"] == model):
            theirs, ours = (_best(study, plan) for plan in plans(row))
            ratio = ours.tokens_per_s_per_gpu / theirs.tokens_per_s_per_gpu
            holds &= ours.fits and ratio >= 1
            _line(model, row["nodes"], *_cells(theirs), *_cells(ours), f"{ratio:.3f}")
        if model in REFERENCES:
            references[model] = _best(study, REFERENCES[model])
    print("\nAWS's reference configurations:")
    for model, outcome in references.items():
        holds &= outcome.fits
        choice, memory, _ = _cells(outcome)
        print(f"- {model} on {outcome.job.world} GPUs, {choice}: {memory}")
    print("\nEvery plan fits, and is at least as fast as AWS's." if holds else "\nFAILED")
    return 0 if holds else 1


def plans(row: dict[str, str]) -> tuple[Plan, Plan]:
    """AWS's, and the one that is left to the search."""
    job = replace(COMMON, nodes=int(row["nodes"]), seq_len=int(row["seq_len"]))
    tokens, tp = int(row["global_tokens"]), int(row["tp"])
    theirs = replace(
        job,
        shard=int(row["shard_degree"]),
        tp=tp,
        batch=tokens // int(row["seq_len"]) // (Machine.described(job).world // tp),
        global_tokens=tokens,
        recompute="full",
        offload="activations" if row["offload"] == "yes" else "none",
    )
    return theirs, replace(job, tp="auto", global_tokens=tokens)


def _best(study: Study, plan: Plan) -> Outcome:
    with quietly():
        return best(study.on(Machine.described(plan)), plan)


def _cells(outcome: Outcome) -> Iterator[str]:
    plan = outcome.plan
    calls = f" x {plan.accumulate}" * (plan.accumulate > 1)
    offload = ", offload" * outcome.placed.schedule.offloads
    yield f"shard={plan.shard}, tp={plan.tp}, batch={plan.batch}{calls}, {plan.collectives}{offload}"
    yield spelled_size(outcome.placed.memory.peak) + " (does not fit)" * (not outcome.fits)
    yield f"{outcome.tokens_per_s_per_gpu:,.0f}"


def _line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
