"""Prints each distinct segment as it runs, for Graphviz. The colours are those of static/page.css."""

from collections.abc import Iterator, Sequence

from parcomp.cost.job import Job
from parcomp.ir.program import Placement
from parcomp.ir.schedule import Phase
from parcomp.pictures.stages import Box, Result, Snapshot
from parcomp.pictures.words import amount, layout_words, listing
from parcomp.printable import printable

_FILLS = {"whole": "#eceff3", "partial": "#f6dcea", "split": "#d3eafa", "rows": "#faf3bd", "": "#ffffff"}
_PENS = {Placement.KEEP: "#007a59", Placement.RECOMPUTE: "#c25400", Placement.OFFLOAD: "#5b3fb5"}
_STYLES = {"weight": "filled,rounded", "input": "filled,rounded", "collective": "filled,diagonals"}


def render(snapshots: Sequence[Snapshot], job: Job, title: str) -> str:
    lines = [
        "digraph parcomp {",
        f'  graph [label={_label(title)}, labelloc=t, fontname="Helvetica"];',
        '  node [shape=box, fontname="Helvetica", fontsize=10];',
    ]
    for number, snapshot in enumerate(snapshots):
        lines += (f"  {line}" for line in _cluster(snapshot, f"s{number}", job))
    return "\n".join([*lines, "}"]) + "\n"


def _cluster(snapshot: Snapshot, prefix: str, job: Job) -> Iterator[str]:
    yield f"subgraph cluster_{prefix} {{"
    yield f"  label={_label(snapshot.name, listing(snapshot.layers))};"
    for phase in Phase:
        yield f"  subgraph cluster_{prefix}_{phase.value} {{"
        yield f"    label={_label(phase.value)};"
        for index, box in enumerate(snapshot.boxes):
            if box.phase is phase:
                yield f"    {prefix}_{index} [{_attributes(box, job)}];"
        yield "  }"
    for index, box in enumerate(snapshot.boxes):
        for source, which in box.reads:
            maker = snapshot.boxes[source]
            pen = _PENS.get(maker.results[which].placement) if maker.phase is not box.phase else None  # type: ignore[arg-type]
            look = f' [style=dashed, color="{pen}"]' if pen else ""
            yield f"  {prefix}_{source} -> {prefix}_{index}{look};"
    yield "}"


def _attributes(box: Box, job: Job) -> str:
    label = _label(box.operator, box.module, *(_result(x, job) for x in box.results), *box.notes)
    layout = next((layout_words(x.layout) for x in box.results if x.layout), "")
    pen = next((f', penwidth=2, color="{_PENS[x.placement]}"' for x in box.results if x.placement), "")
    fill = _FILLS[layout.partition(" ")[0]]
    return f'label={label}, style="{_STYLES.get(box.kind, "filled")}", fillcolor="{fill}"{pen}'


def _result(result: Result, job: Job) -> str:
    facts = [result.type, amount(job.bytes(result.val)), layout_words(result.layout)]
    facts += [result.placement.value] if result.placement else []
    return f"{result.name}: {', '.join(filter(None, facts))}"


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities even in a quoted string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
