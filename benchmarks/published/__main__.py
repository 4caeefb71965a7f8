"""Prints the cost model's error on published training runs: python -m benchmarks.published FOLDER."""

import argparse
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import transformers
from rich.console import Console
from rich.progress import track

from benchmarks.published import fit
from benchmarks.published.plot import plot
from benchmarks.published.pricing import Priced, price
from benchmarks.published.runs import ABLATION, AXES, FITTED, FOUNDRY, OTHERS, SCALING, read_runs
from parcomp import ParcompError

BOUNDS = {SCALING: 0.06, FOUNDRY: 0.08}
PLOT = Path(__file__).parents[2] / "docs" / "images" / "published.svg"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.published", description=__doc__)
    parser.add_argument("folder", type=Path, help="of the measurements: see docs/cost-model.md")
    parser.add_argument("--fit", action="store_true", help="fit the constants, also without each model")
    parser.add_argument("--plot", type=Path, default=PLOT, help="the SVG to write (default: the docs')")
    options = parser.parse_args()
    try:
        runs = read_runs(options.folder)
    except ParcompError as error:
        parser.error(str(error))
    transformers.logging.set_verbosity_error()
    priced = list(track(price(runs), "Pricing", len(runs), console=Console(stderr=True), transient=True))
    holds = report(priced)
    options.plot.write_text(plot(priced), encoding="utf-8")
    if options.fit:
        report_fits(priced, options.folder)
    return 0 if holds else 1


def report(priced: Sequence[Priced]) -> bool:
    """Whether the mean errors are inside their bounds, and the ablation is in its published order."""
    names = "Table Model GPU Nodes Batch shard tp cp pp recompute Stack Published Predicted Error Capped"
    plain = [x for x in priced if x.run.table == OTHERS and x.run.is_capped and x.run.plan.kernels != "torch"]
    rates = fit.fit_rates(plain) if plain else {}
    print("Tokens/s for each GPU. Capped is the error with these rates, from the runs without tp, cp or pp:")
    print(", ".join(f"{name} = {value:.0f}" for name, value in rates.items()), end="\n\n")
    _table(names.split(), [_row(x, rates) for x in priced])
    tables = {
        name: [x for x in priced if x.run.table == name]
        for name in dict.fromkeys(x.run.table for x in priced)
    }
    rows = []
    for name, found in tables.items():
        rows.append([name, *_summary(found), f"{BOUNDS[name]:.0%}" if name in BOUNDS else "not fitted"])
        kinds = {x: x.outcome.job.cluster.gpu if name == FOUNDRY else x.run.plan.kernels for x in found}
        for kind in sorted(set(kinds.values())) if len(set(kinds.values())) > 1 else ():
            rows.append([f"  {kind}", *_summary([x for x in found if kinds[x] == kind]), ""])
        if name == AXES and rates:
            rows.append(["  with the capped H100s' rates", *_summary(found, rates), ""])
            for axis in ("tp", "cp", "pp"):
                own = [x for x in found if _axis(x) == axis]
                rows += [[f"    by {axis}", *_summary(own, rates), ""]] if own else []
    _table(["Table", "Runs", "Mean error", "Bias", "Worst", "Bound"], rows)

    ablation = tables.get(ABLATION, [])
    widest = [x for x in ablation if x.run.plan.nodes == max(y.run.plan.nodes for y in ablation)]
    widest.sort(key=lambda x: x.run.value)
    in_order = all(a.predicted_s() > b.predicted_s() for a, b in itertools.pairwise(widest))
    order = " < ".join(x.run.stack for x in widest)
    print(f"The ablation on most nodes, {order}, is {'' if in_order else 'NOT '}predicted in that order.")
    return in_order and all(fmean(abs(x.error()) for x in tables[t]) <= most for t, most in BOUNDS.items())


def report_fits(priced: Sequence[Priced], folder: Path) -> None:
    rows = []
    for link in fit.LINKS:
        values, error = fit.fit_link(folder, *link)
        found = ", ".join(f"{name} = {value:.3g}" for name, value in zip(link[3], values, strict=True))
        rows.append([link[2], found, f"{error:.1%}"])
    print()
    _table(["Preset", "Fitted to NCCL's tests", "Mean error"], rows)

    runs = [x for x in priced if x.run.table in FITTED]
    rows = [[c.name, ", ".join(c.gpus), f"{c.shipped:g}", f"{x:.3g}"] for c, x in fit.fit_gpus(runs).items()]
    _table(["Constant", "GPUs", "Shipped", "Fitted"], rows)

    rows = []
    for model in dict.fromkeys(x.run.model.name for x in runs):
        without = fit.fit_gpus([x for x in runs if x.run.model.name != model])
        own = [x for x in runs if x.run.model.name == model]
        left_out = fmean(abs(x.error(fit.constants_for(x, without))) for x in own)
        rows.append([model, *_summary(own)[:2], f"{left_out:.1%}"])
    _table(["Model", "Runs", "Mean error", "When left out of the fit"], rows)


def _axis(x: Priced) -> str:
    """A run with several counts as the first of these."""
    return next(axis for axis in ("cp", "pp", "tp") if getattr(x.run.plan, axis) > 1)


def _row(x: Priced, capped: Mapping[str, float]) -> list[str]:
    run, plan = x.run, x.run.plan
    degrees = plan.shard, plan.tp, plan.cp, plan.pp
    sizes = plan.nodes, f"{plan.batch} × {plan.seq_len}", *degrees, plan.recompute
    rates = (f"{x.tokens / seconds:.0f}" for seconds in (x.published_s, x.predicted_s()))
    return [
        run.table,
        run.model.name,
        plan.cluster.gpu,
        *map(str, sizes),
        run.stack,
        *rates,
        f"{x.error():+.1%}",
        f"{x.error(capped):+.1%}" if run.is_capped else "",
    ]


def _summary(priced: Sequence[Priced], capped: Mapping[str, float] | None = None) -> list[str]:
    errors = [x.error(capped if x.run.is_capped else None) for x in priced]
    return [
        str(len(errors)),
        f"{fmean(map(abs, errors)):.1%}",
        f"{fmean(errors):+.1%}",
        f"{max(errors, key=abs):+.1%}",
    ]


def _table(head: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)


if __name__ == "__main__":
    sys.exit(main())
