"""Times a training step under parcomp and under its peers: `python -m benchmarks.step 1b 7b-full`.

Every contender has a process of its own. All start together, so that their imports overlap, and then use
the device one at a time. Exits with 1 if one of them fails or their losses disagree.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, Case, Contender
from benchmarks.report import Result, disagreements, table
from benchmarks.worker import Failure, Worker


def compete(case: Case, contender: Contender, args: argparse.Namespace, cache: str, pipe: Connection) -> None:
    """A contender's process: imports, says so, waits for its turn, and sends its result."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", TRITON_CACHE_DIR=f"{cache}/triton")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch  # Here, because torch reads those variables, and the parent has no use for it.

    from benchmarks import measure

    obstacle = measure.obstacle(contender, args.device)
    pipe.send(None)
    pipe.recv()
    if obstacle:
        pipe.send(Result(contender.name, skipped=obstacle))
        return
    try:
        if args.device == "cuda" and not torch.cuda.is_available():
            pipe.send(Result(contender.name, error="no GPU was found; the tiny cases run with --device cpu"))
            return
        result, step = measure.measure(case, contender, torch.device(args.device))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Result(contender.name, error=f"{type(error).__name__}: {error}".splitlines()[0][:200]))
        return
    pipe.send(result)
    if args.profile:
        print(measure.top_kernels(step, torch.device(args.device)), flush=True)


class Entrant(Worker):
    def __init__(self, case: Case, contender: Contender, args: argparse.Namespace, cache: str) -> None:
        super().__init__(compete, (case, contender, args, cache), args.timeout)
        self.name, self.cache = contender.name, cache

    def result(self) -> Result:
        answer = self.run()
        return Result(self.name, error=answer.cause) if isinstance(answer, Failure) else answer


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--only", metavar="NAME,...", help="run only these contenders")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every step's time and loss here")
    parser.add_argument("--profile", action="store_true", help="print the top kernels of one more step")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--recompute", metavar="N", help="parcomp's recompute, instead of the case's")
    parser.add_argument("--timeout", type=float, default=300, metavar="S", help="limit for each contender")
    args = parser.parse_args()

    cases = [CASES[name] for name in dict.fromkeys(args.cases)]
    names = list(dict.fromkeys(contender.name for case in cases for contender in case.contenders))
    only = args.only.split(",") if args.only else names
    if unknown := [name for name in only if name not in names]:
        parser.error(f"--only: no contender {', '.join(unknown)} here; choose from {', '.join(names)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")

    def adjusted(contender: Contender) -> Contender:
        if contender.engine != "parcomp" or args.recompute is None:
            return contender
        recompute = int(args.recompute) if args.recompute.isdigit() else args.recompute
        return dataclasses.replace(contender, recompute=recompute)

    cases = [
        dataclasses.replace(case, contenders=tuple(adjusted(c) for c in case.contenders if c.name in only))
        for case in cases
    ]
    return args, [case for case in cases if case.contenders]


def run_case(case: Case, entrants: list[Entrant], json_file: Path | None, record: dict[str, Any]) -> bool:
    results: list[Result] = []
    for index, entrant in enumerate(entrants):
        result = entrant.result()
        if any(earlier.cache == entrant.cache for earlier in entrants[:index]):
            result.cold_s = None
        results.append(result)
        print(f"[{case.name}] {result}", flush=True)
        record[case.name] = {
            "case": dataclasses.asdict(case),
            "results": [dataclasses.asdict(result) for result in results],
            "disagreements": disagreements(results),
        }
        if json_file:
            json_file.write_text(json.dumps(record, indent=1))
        entrant.close(patience=60)  # The next one needs the device's memory.

    parted = disagreements(results)
    print(f"\n{table(case, results)}")
    for line in parted:
        print(f"LOSSES DISAGREE: {line}")
    if not parted and sum(bool(result.losses) for result in results) > 1:
        print("The losses agree.")
    print(flush=True)
    return not parted and not any(result.error for result in results)


def main() -> int:
    args, cases = parse_arguments()
    entrants: dict[str, list[Entrant]] = {case.name: [] for case in cases}
    with tempfile.TemporaryDirectory(prefix="parcomp-step-", ignore_cleanup_errors=True) as caches:
        try:
            for case in cases:
                for contender in case.contenders:
                    # The whole-model peers compile the same graph, for a minute or more: they share it.
                    owner = "whole" if contender.engine == "whole" else contender.name
                    cache = f"{caches}/{case.name}/{owner}"
                    entrants[case.name].append(Entrant(case, contender, args, cache))
            for case in cases:  # Nothing is timed while anyone is still importing.
                for entrant in entrants[case.name]:
                    entrant.await_ready()
            record: dict[str, Any] = {}
            passed = [run_case(case, entrants[case.name], args.json, record) for case in cases]
        finally:
            for group in entrants.values():
                for entrant in group:
                    entrant.close(patience=0)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
