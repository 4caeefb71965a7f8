"""`parcomp checkpoint inspect` and `parcomp checkpoint export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from parcomp.cli.exits import FAILED, stop
from parcomp.cli.terminal import JsonFlag, quietly, say, say_json
from parcomp.plan.budgets import spelled_size
from parcomp.plan.fields import RARE_AXES

CheckpointArgument = Annotated[
    Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or a folder of them for its latest.")
]


def inspect(
    path: CheckpointArgument,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every byte, and check its checksum.")
    ] = False,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say what a checkpoint holds, and whether it is whole."""
    from parcomp.checkpoint import summary
    from parcomp.checkpoint.files import Damaged

    try:
        index = _open(path)
        found = summary.summarise(index) | {"whole": True, "verified": verify}
        if verify:
            summary.verify(index)
    except Damaged as error:
        if as_json:
            say_json({"path": str(path), "whole": False, "error": str(error)})
        stop(FAILED, str(error))
    if tensors:
        found["tensors"] = summary.list_tensors(index)
    if as_json:
        say_json(found)
    else:
        _print(found)


def export(
    path: CheckpointArgument,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where the model goes.")],
    key: Annotated[str | None, typer.Option(help="Which model, where the state held several.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. By default, as saved.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="The size of one output file.")] = "5GB",
    as_json: JsonFlag = False,
) -> None:
    """Write a checkpoint's model as a folder for transformers, or its adapters as one for PEFT."""
    from parcomp.checkpoint.export import choose_model, export

    with quietly():
        index = _open(path)
        key = choose_model(index, key)
        export(index, key, output, dtype=dtype, max_shard_size=max_shard_size)
    if as_json:
        say_json({"checkpoint": str(index.path), "key": key, "output": str(output)})
    else:
        say(f"Exported {key} of {index.path} to {output}")


def _open(path: Path) -> Any:
    from parcomp.checkpoint import folders, latest
    from parcomp.checkpoint.index import Index
    from parcomp.checkpoint.manifest import MANIFEST

    is_run = not (path / MANIFEST).exists() and folders.candidates(path)
    return Index((latest(path) or path) if is_run else path)


def _print(found: dict[str, Any]) -> None:
    say(found["path"], style="bold")
    ranks = f"{found['world_size']} rank{'s' * (found['world_size'] > 1)}"
    say(f"  saved {found['saved']} by {ranks}, {spelled_size(found['bytes'])}")
    say(f"  format version {found['format_version']}")
    width = max(map(len, found["entries"]), default=0)
    for key, entry in found["entries"].items():
        say(f"  {key:{width}}  {', '.join(_facts(entry))}")
    say(f"  random generators: {', '.join(found['generators'])}")
    for name, tensor in found.get("tensors", {}).items():
        say(f"    {name}  {tensor['dtype']}{tensor['shape']}")
    if found["verified"]:
        say("Whole: every checksum is right.", style="bold green")
    else:
        say("Every file is there, with its size. --verify checks their contents.")


def _facts(entry: dict[str, Any]) -> list[str]:
    facts = [] if entry["kind"] == "value" else [entry["class"]]
    if entry["kind"] == "module":
        facts += [f"{entry['parameters']:,} parameters", *(f"adapter {name}" for name in entry["adapters"])]
        facts += [f"{name}={entry['plan'][name]}" for name in ("shard", "tp", "precision") if entry["plan"]]
        facts += [f"{x}={n}" for x in RARE_AXES if (n := (entry["plan"] or {}).get(x, 1)) != 1]
    elif entry["kind"] == "optimizer":
        facts.append(f"groups of {' and '.join(map(str, entry['groups']))} tensors")
    else:
        facts.append(str(entry["value"])[:200])
    facts += [spelled_size(entry["bytes"])] * bool(entry["tensors"])
    return facts + ["differs between ranks"] * entry["differs_between_ranks"]
