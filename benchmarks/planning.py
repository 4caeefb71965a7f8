"""Times `explain` and `search` against a bare torch.export: `python -m benchmarks.planning`.

Each figure comes from a process of its own, which does its imports and builds the model on `meta` before the
clock starts. Exits with 1 if a ratio misses its target.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

BATCH, LENGTH, GLOBAL_TOKENS, GPUS_PER_NODE = 2, 4096, 2**22, 8
# Time and memory may exceed proportion to the layers, or constancy over GPUs, by this much noise.
SLACK = 1.25


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # by which the process's peak grew


def export(model: Any, symbolic: bool) -> None:
    import torch

    model.config.use_cache = False
    batch = {x: torch.zeros(BATCH, LENGTH, dtype=torch.long, device="meta") for x in ("input_ids", "labels")}
    shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in batch} if symbolic else None
    torch.export.export(model, (), batch, dynamic_shapes=shapes, strict=False)


def explain(model: Any, nodes: int) -> None:
    import parcomp

    parcomp.explain(model, parcomp.Plan(cluster="p4d", nodes=nodes, batch=BATCH, seq_len=LENGTH))


def search(model: Any, nodes: int) -> None:
    from parcomp import Plan
    from parcomp.planner.search import search
    from parcomp.report.inquiry import inquire

    plan = Plan(cluster="p4d", nodes=nodes, tp="auto", seq_len=LENGTH, global_tokens=GLOBAL_TOKENS)
    inquiry = inquire(model, plan, open_batch=True)
    search(inquiry.study, inquiry.asked, batches=True)


def measure(task: Callable[[Any, Any], None], argument: Any, preset: str, layers: int, cache: str) -> Cost:
    os.environ.update(PARCOMP_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="")
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import parcomp.report.build  # noqa: F401
    from parcomp.cli.presets import PRESETS
    from parcomp.torch_private import load_tracer

    load_tracer()
    config = AutoConfig.for_model(**PRESETS[preset] | {"num_hidden_layers": layers})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)

    def reading() -> Cost:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Cost(
            time.perf_counter(), time.process_time(), peak / (2**20 if sys.platform == "darwin" else 2**10)
        )

    before = reading()
    task(model, argument)
    return Cost(*(after - start for after, start in zip(reading(), before, strict=True)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama2-70b", help="a preset whose config has num_hidden_layers")
    parser.add_argument("--layers", type=int, nargs="+", default=[20, 40, 80], help="ratios are of the last")
    parser.add_argument("--gpus", type=int, default=1024, help="for the ratios")
    parser.add_argument("--other-gpus", type=int, nargs="*", default=[8, 16384])
    parser.add_argument("--cpu-time", action="store_true", help="judge by CPU time, for a busy machine")
    args = parser.parse_args()
    if min(args.layers) < 1 or any(n < 1 or n % GPUS_PER_NODE for n in (args.gpus, *args.other_gpus)):
        parser.error(f"layers must be positive, and GPUs whole nodes of {GPUS_PER_NODE}")
    return args


def main() -> int:
    args = parse_arguments()
    layers, nodes = args.layers[-1], args.gpus // GPUS_PER_NODE
    print(f"{args.model}, length {LENGTH}, on p4d nodes\n")
    print(f"{'':<28}{'layers':>7}{'GPUs':>7}{'seconds':>9}{'CPU s':>8}{'peak MiB':>10}")

    def run(title: str, task: Any, argument: Any, layers: int = layers, cache: str | None = None) -> Cost:
        with (
            tempfile.TemporaryDirectory(prefix="parcomp-planning-") as empty,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            cost = process.submit(measure, task, argument, args.model, layers, cache or empty).result()
        gpus = "" if task is export else argument * GPUS_PER_NODE
        figures = f"{cost.seconds:>9.1f}{cost.cpu_seconds:>8.1f}{cost.megabytes:>+10.0f}"
        print(f"{title:<28}{layers:>7}{gpus:>7}{figures}", flush=True)
        return cost

    fixed = run("torch.export, fixed sizes", export, False)
    bare = run("torch.export, symbolic", export, True)
    with tempfile.TemporaryDirectory(prefix="parcomp-planning-") as cache:
        cold = run("explain, cold", explain, nodes, cache=cache)
        warm = run("explain, warm", explain, nodes, cache=cache)
    searched = run("search, cold", search, nodes)
    by_layers = {n: run("explain, cold", explain, nodes, n) for n in args.layers[:-1]}
    by_gpus = {n: run("explain, cold", explain, n // GPUS_PER_NODE) for n in args.other_gpus}

    def slower(one: Cost, other: Cost) -> float:
        return one.cpu_seconds / other.cpu_seconds if args.cpu_time else one.seconds / other.seconds

    ratios: list[tuple[str, float, float | None]] = [
        ("cold explain / export with symbolic sizes, as parcomp's are", slower(cold, bare), 1.5),
        ("cold explain / export with fixed sizes", slower(cold, fixed), None),
        ("warm explain / cold explain", slower(warm, cold), 0.2),
        ("cold search / cold explain", slower(searched, cold), 3),
    ]
    growths = [(f"{layers} / {n} layers", cold, x, layers / n * SLACK) for n, x in by_layers.items()]
    for n, x in by_gpus.items():
        (few, less), (many, more) = sorted([(n, x), (args.gpus, cold)])
        growths.append((f"{many} / {few} GPUs", more, less, SLACK))
    for title, more, less, limit in growths:
        ratios.append((f"time, {title}", slower(more, less), limit))
        ratios.append((f"memory, {title}", more.megabytes / max(less.megabytes, 1), limit))
    print()
    for title, ratio, limit in ratios:
        verdict = "" if limit is None else f"  at most {limit:g}" + "  MISSED" * (ratio > limit)
        print(f"{title:<60}{ratio:>6.2f}{verdict}")
    return int(any(limit is not None and ratio > limit for _, ratio, limit in ratios))


if __name__ == "__main__":
    sys.exit(main())
