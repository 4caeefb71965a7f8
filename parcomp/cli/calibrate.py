"""`parcomp calibrate`: its flags, and its report as text and as JSON."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.measuring import Device, DeviceOption, stages
from parcomp.cli.outputs import check_output
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json
from parcomp.plan.cluster import cluster_of
from parcomp.plan.files import SUFFIXES

if TYPE_CHECKING:
    from parcomp.measure.calibration import Calibration

_LEGEND = {"given": "from --cluster", "assumed": "assumed: not measured"}


def calibrate(
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="The cluster file: TOML, YAML or JSON.")
    ],
    cluster: Annotated[
        str | None,
        typer.Option(metavar="PRESET|FILE", help="Supplies what is not measured: the node and the network."),
    ] = None,
    device: DeviceOption = Device.CUDA,
    as_json: JsonFlag = False,
) -> None:
    """Measure this machine and write a cluster file. Under torchrun, measure its collectives too."""
    is_first = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    if is_first:
        check_output(output, (), SUFFIXES)
    given = None if cluster is None else cluster_of(cluster)

    import torch

    from parcomp.measure import calibration
    from parcomp.measure.device import choose, name_of

    choose(device)
    try:
        with quietly(), stages("Measuring", calibration.STAGES, is_first) as start:
            found, world = calibration.calibrate(given, start)
    except torch.OutOfMemoryError:
        stop(FAILED, "out of memory. Calibrating needs about 6 GiB of an otherwise idle GPU.")
    if not is_first:
        return
    found.cluster.save(output)
    report = {"file": output, "device": name_of(world.device), "ranks": world.size, **_as_json(found)}
    (say_json if as_json else _print_report)(report)


def _as_json(found: "Calibration") -> dict[str, Any]:
    samples = [
        {"what": x.what, "measured_s": x.seconds, "predicted_s": x.predicted(found.cluster)}
        for x in found.samples
    ]
    return {
        "cluster": found.cluster.to_dict(),
        "sources": found.sources,
        "samples": samples,
        "notes": found.notes,
    }


def _print_report(report: dict[str, Any]) -> None:
    say(f"{report['device']}, {report['ranks']} rank{'s' * (report['ranks'] > 1)}", style="bold")
    for name, value in report["cluster"].items():
        source, shown = report["sources"][name], f"{value:g}" if isinstance(value, float) else str(value)
        say(f"  {name:<26}{shown:>12}  {_LEGEND.get(source, source)}", style="dim" * (source != "measured"))
    width = max(len(sample["what"]) for sample in report["samples"])
    say("", f"  {'':<{width}}  measured ms  by the model", style="bold")
    for x in report["samples"]:
        say(f"  {x['what']:<{width}}  {1e3 * x['measured_s']:>11.4g}  {1e3 * x['predicted_s']:>12.4g}")
    say("", *report["notes"], f"Wrote {report['file']}. Give it to a command as --cluster.")
