"""Writes a picture in the format that its file's name asks for."""

import os
import re
from pathlib import Path

from parcomp.atomic import write_whole
from parcomp.cost.estimate import Estimate
from parcomp.errors import ParcompError
from parcomp.pictures import dot, page, perfetto
from parcomp.pictures.stages import Stages, snapshots

FORMATS = {".html": "html", ".dot": "dot", ".json": "perfetto"}


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ParcompError(
            f"{path}: a picture's name must end in .html (a page), .dot (Graphviz) or .json (Perfetto)."
        )
    return FORMATS[suffix]


def write(path: str | os.PathLike[str], stages: Stages, estimate: Estimate, source: str, title: str) -> None:
    """`source` is the generated code. Where `stages` saw no pass, the page has the finished graphs alone."""
    kind = format_of(path)
    if kind == "perfetto":
        text = perfetto.render(estimate, title)
    elif kind == "dot":
        text = dot.render(snapshots(estimate.schedule.program), estimate.job, title)
    else:
        passes = stages.passes or {"final": snapshots(estimate.schedule.program)}
        text = page.render(passes, estimate, source, title)
    _save(Path(path), text)


def dump(
    folder: str | os.PathLike[str], name: str, stages: Stages, estimate: Estimate, source: str, title: str
) -> list[Path]:
    """Writes every format and the generated code. `name` may be a model's, and cannot leave the folder."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[-128:] or "model"
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ParcompError(f"the folder {os.fspath(folder)} cannot be made: {error.strerror}.") from None
    paths = [Path(folder, stem + suffix) for suffix in (".py", *FORMATS)]
    _save(paths[0], source)
    for path in paths[1:]:
        write(path, stages, estimate, source, title)
    return paths


def _save(path: Path, text: str) -> None:
    try:
        write_whole(path, text)
    except OSError as error:
        raise ParcompError(f"{path} cannot be written: {error.strerror}.") from None
