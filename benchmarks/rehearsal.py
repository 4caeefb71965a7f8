"""Checks the cost model against rehearsals on the GPU at hand: `python -m benchmarks.rehearsal`.

Calibrates once, and rehearses each case in a process of its own. All are traced and planned together, and
then use the device one at a time. Results are written as they come, and a second run with the same --out
measures only the cases that have no measurement there. Exits with 1 if a case is outside its bounds.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES
from benchmarks.models import Config
from benchmarks.worker import Failure, Worker
from parcomp import Cluster, Plan
from parcomp.cli.presets import PRESETS

PEAK_BOUND, STEP_BOUND = 0.03, 0.07
NO_OFFLOAD = "-no-offload"
_P4D, _P5 = {"cluster": "p4d", "nodes": 32}, {"cluster": "p5", "nodes": 1}
_STAGES = {**_P5, "pp": 4, "shard": 2, "seq_len": 4096, "recompute": "none", "offload": "none"}
_MIXTURE = {"cluster": "p4de", "nodes": 8, "shard": 64, "batch": 1, "seq_len": 4096}
#: A preset and a plan for a named cluster. Only their steps are priced at the calibrated card's rates.
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "13b-32k": ("llama2-13b", {**_P4D, "cp": "auto", "seq_len": 2**15, "global_tokens": 2**22}),
    "7b-pp-8": ("llama2-7b", {**_STAGES, "batch": 8, "microbatches": 8}),
    "7b-pp-32": ("llama2-7b", {**_STAGES, "batch": 32, "microbatches": 32}),
    "mixtral-ep": ("mixtral-8x7b", {**_MIXTURE, "ep": 8}),
    # Last, since it needs the memory that waiting cases hold.
    "8b-128k": ("llama3-8b", {**_P5, "cp": 8, "batch": 1, "seq_len": 2**17}),
}
USUAL = ("1b", "135m", "7b-short", "7b", f"7b{NO_OFFLOAD}", "70b", f"70b{NO_OFFLOAD}", *JOBS)
NAMES = [*(name + suffix for name in CASES for suffix in ("", NO_OFFLOAD)), *JOBS]

#: What `parcomp rehearse --json` prints, or only "failure".
Row = dict[str, Any]


def job_of(name: str, card: Cluster, host_memory: str) -> tuple[Config, Plan, int]:
    """With the steps to time."""
    if name in JOBS:
        preset, fields = JOBS[name]
        return PRESETS[preset], Plan(**fields, host_memory=host_memory), 1
    case = CASES[name.removesuffix(NO_OFFLOAD)]
    plan = Plan(
        **case.plan_fields(),
        cluster=replace(card, gpus_per_node=case.gpus_per_node),
        offload="none" if name.endswith(NO_OFFLOAD) else "auto",
        host_memory=host_memory,
    )
    return case.config, plan, case.steps


def play(name: str, args: argparse.Namespace, pipe: Connection) -> None:
    """A case's process: plans, says so, waits for its turn, and sends its row."""
    from benchmarks.weights import empty_model
    from parcomp.measure.comparison import compare
    from parcomp.measure.device import choose
    from parcomp.measure.rehearsal import rehearse
    from parcomp.report.inquiry import inquire

    try:
        choose(args.device)
        card = Cluster.load(args.out / "cluster.toml")
        config, plan, steps = job_of(name, card, args.host_memory)
        inquiry = inquire(empty_model(config), plan)
        if not inquiry.outcome.fits:
            pipe.send(Failure(inquiry.outcome.placed.shortfall()))
            return
        pipe.send(None)
        pipe.recv()
        outcome = inquiry.outcome.at(0)
        pipe.send(compare(outcome, rehearse(inquiry.study, outcome, steps), card).to_dict())
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(f"{type(error).__name__}: {error}".splitlines()[0][:300]))


def faults(row: Row) -> list[str]:
    """The allocator's cap is what holds a case to its budget: beyond it, memory runs out."""
    if row["failure"]:
        return [row["failure"]]
    bounds = ("peak", row["peak_error"], PEAK_BOUND), ("step", row["step_error"], STEP_BOUND)
    return [
        f"the {what} was not measured"
        if error is None
        else f"the {what} is {error:+.1%} off, beyond {bound:.0%}"
        for what, error, bound in bounds
        if error is None or not abs(error) <= bound
    ]


def table(rows: dict[str, Row]) -> str:
    """In Markdown. An error is predicted over measured, less 1."""
    heads = "Case|Peak GiB|Predicted|Error|Reserved|Cap|Retries|Pinned GiB|Step ms|Predicted|Error"
    cells = [heads.split("|")]
    for name, row in rows.items():
        if "measured" not in row:
            continue
        found, predicted = row["measured"], row["predicted"]
        figures = (
            *((x, 2**-30, ".2f") for x in (found["peak_bytes"], predicted["peak_bytes"])),
            (row["peak_error"], 1, "+.1%"),
            *((found[x], 2**-30, ".2f") for x in ("reserved_bytes", "cap_bytes")),
            (found["allocator_retries"], 1, "d"),
            (found["pinned_bytes"], 2**-30, ".1f"),
            *((x, 1e3, ".1f") for x in (found["step_s"], predicted["free_wire_step_s"])),
            (row["step_error"], 1, "+.1%"),
        )
        cells.append([name, *("-" if x is None else format(x * unit, style) for x, unit, style in figures)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
    devices = ", ".join(dict.fromkeys(row["device"] for row in rows.values() if "device" in row))
    failed = [f"{name}: FAILED, {fault}" for name, row in rows.items() for fault in faults(row)]
    return "\n".join([f"Rank 0 on a stand-in wire; {devices or 'nothing ran'}", "", *lines, "", *failed])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rehearsal", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default {', '.join(USUAL)}")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/rehearsal"), metavar="FOLDER", help="for the results"
    )
    parser.add_argument("--again", action="store_true", help="measure these cases even if they have results")
    parser.add_argument("--cluster", default="p5en", help="the node and network around the calibrated GPU")
    parser.add_argument(
        "--host-memory", default="32GiB", help="that a plan may pin; a GiB takes half a second"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--timeout", type=float, default=240, metavar="S", help="limit for each case")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in NAMES]:
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {args.out}: {error.strerror}")
    return args


def main() -> int:
    args, start = parse_arguments(), time.monotonic()
    cluster, file = args.out / "cluster.toml", args.out / "rehearsal.json"
    if not cluster.exists():
        file.unlink(missing_ok=True)  # Its predictions were another calibration's.
        command = ["calibrate", "-o", str(cluster), "--cluster", args.cluster, "--device", args.device]
        if code := subprocess.run([sys.executable, "-m", "parcomp", *command]).returncode:
            return code
    rows: dict[str, Row] = json.loads(file.read_text()) if file.exists() else {}
    names, workers = list(dict.fromkeys(args.cases or USUAL)), {}
    try:
        for name in names:
            if args.again or name not in rows or rows[name]["failure"]:
                workers[name] = Worker(play, (name, args), args.timeout)
        for worker in workers.values():  # Nothing is timed while anyone is still planning.
            worker.await_ready()
        for name, worker in workers.items():
            answer = worker.run()
            rows[name] = {"failure": answer.cause} if isinstance(answer, Failure) else answer
            draft = file.with_suffix(".draft")
            draft.write_text(json.dumps(rows, indent=1))
            draft.replace(file)
            verdict = "; ".join(faults(rows[name])) or "inside its bounds"
            print(f"[{time.monotonic() - start:.0f} s] {name}: {verdict}", flush=True)
            worker.close(patience=20)  # The next one needs the device's memory.
    finally:
        for worker in workers.values():
            worker.close(patience=0)
    print(f"\n{table({name: rows[name] for name in names})}")
    return 1 if any(faults(rows[name]) for name in names) else 0


if __name__ == "__main__":
    sys.exit(main())
