"""Assembles one HTML page from the files in static/ and the data that they draw."""

import base64
import hashlib
import html
import json
import string
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from parcomp.cost.estimate import Estimate
from parcomp.cost.job import Job
from parcomp.pictures import history
from parcomp.pictures.stages import Box, Result, Snapshot
from parcomp.pictures.words import layout_words, listing, source_line
from parcomp.plan.fields import RARE_AXES
from parcomp.plan.machine import Machine
from parcomp.printable import printable

_SCRIPTS = ("elements", "layout", "shapes", "details", "graph", "charts", "code", "page")
_SHOWN_FIELDS = (
    "shard",
    "tp",
    "cp",
    "ep",
    "pp",
    "batch",
    "seq_len",
    "accumulate",
    "recompute",
    "offload",
    "keep_gathered",
    "collectives",
)


def render(passes: Mapping[str, Sequence[Snapshot]], estimate: Estimate, source: str, title: str) -> str:
    data = {"title": printable(title), "code": source, "summary": _summary(estimate)}
    data |= _graphs(passes, estimate.job) | _history(estimate)
    script = "\n".join(['"use strict";', *(_static(f"{name}.js") for name in _SCRIPTS)])
    return string.Template(_static("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_static("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Only "<" can end a script element, or start a comment in one.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _summary(estimate: Estimate) -> dict[str, Any]:
    job, timeline, memory = estimate.job, estimate.timeline, estimate.memory
    plan, cluster = job.plan, job.cluster
    budget, host_budget = Machine(job.world, cluster, cluster.gpus_per_node).budgets(plan)
    fields = {
        name: getattr(plan, name)
        for name in _SHOWN_FIELDS
        if name not in RARE_AXES or getattr(plan, name) != 1
    }
    return {
        "hardware": f"{job.world} × {cluster.gpu}",
        "plan": ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None),
        "fits": memory.peak <= budget and memory.host_peak <= host_budget,
        "peak": memory.peak,
        "peakAt": printable(memory.peak_at),
        "atPeak": dict(memory.at_peak),
        "budget": budget,
        "hostPeak": memory.host_peak,
        "hostBudget": host_budget,
        "step": timeline.step_s,
        "call": timeline.call_s,
        "calls": plan.accumulate,
        "optimizer": timeline.optimizer_s,
        "exposed": timeline.exposed_comm_s,
    }


def _graphs(passes: Mapping[str, Sequence[Snapshot]], job: Job) -> dict[str, Any]:
    """A graph that several passes leave alike is written once, and so is a line of the model's source."""
    graphs: list[list[dict[str, Any]]] = []
    lines: dict[str, int] = {}

    def result(x: Result) -> dict[str, Any]:
        facts = {"layout": layout_words(x.layout), "placement": x.placement.value if x.placement else ""}
        sizes = {"type": x.type, "shape": job.shape(x.val), "bytes": job.bytes(x.val)}
        return {"name": x.name, "role": printable(x.role)} | sizes | facts

    def box(x: Box) -> dict[str, Any]:
        return {
            "kind": x.kind,
            "phase": x.phase.value,
            "operator": printable(x.operator),
            "results": list(map(result, x.results)),
            "reads": x.reads,
            "module": printable(x.module),
            "line": lines.setdefault(x.line, len(lines)),
            "notes": list(map(printable, x.notes)),
        }

    def segment(x: Snapshot) -> dict[str, Any]:
        boxes = list(map(box, x.boxes))
        if boxes not in graphs:
            graphs.append(boxes)
        return {"name": x.name, "steps": x.steps, "layers": listing(x.layers), "graph": graphs.index(boxes)}

    listed = [{"name": name, "segments": list(map(segment, found))} for name, found in passes.items()]
    return {"passes": listed, "graphs": graphs, "lines": list(map(source_line, lines))}


def _history(estimate: Estimate) -> dict[str, Any]:
    bars = [
        {
            "stream": bar.stream,
            "phase": bar.phase.value,
            "name": bar.name,
            "start": bar.interval.start,
            "stop": bar.interval.stop,
            "exposed": bar.interval.exposed_s,
            "transfers": list(map(history.describe, bar.interval.transfers)),
        }
        for bar in history.bars(estimate)
    ]
    levels = list(history.memory_levels(estimate))
    categories = list(dict.fromkeys([*estimate.memory.at_peak, *(key for _, x in levels for key in x)]))
    return {
        "streams": [name for name in history.streams(estimate) if any(bar["stream"] == name for bar in bars)],
        "bars": bars,
        "categories": categories,
        "levels": [{"time": time, "bytes": [x.get(key, 0) for key in categories]} for time, x in levels],
    }
