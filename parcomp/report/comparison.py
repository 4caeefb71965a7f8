"""What differs between two reports on one model, as data and as text."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from parcomp.plan.budgets import spelled_size
from parcomp.report.data import Report
from parcomp.report.naming import pattern, spanned
from parcomp.report.page import Page, rate, seconds
from parcomp.report.text import PLACED, both_passes, subject, verdict, write_notes

Key = TypeVar("Key")

_TRANSFER_COLUMNS = ("", "", "count", "size", "ranks/nodes", "each")
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "gpus": ("GPUs", "{:,}".format),
    "tokens_per_step": ("tokens a step", "{:,}".format),
    "tokens_per_s_per_gpu": ("tokens/s per GPU", rate),
    "mfu": ("MFU", "{:.1%}".format),
    "step_s": ("step", seconds),
    "compute_s": ("  compute", seconds),
    "exposed_comm_s": ("  exposed communication", seconds),
    "optimizer_s": ("  optimizer", seconds),
    "host_peak_bytes": ("host memory", spelled_size),
    "peak_bytes": ("peak memory", spelled_size),
}


@dataclass(frozen=True)
class Comparison:
    """Each difference is a dict with `a` and `b`, which are None for what one side does not have."""

    a: Report
    b: Report

    def fields(self) -> dict[str, dict[str, Any]]:
        return dict(_differences(self.a.plan.to_dict(), self.b.plan.to_dict()))

    def figures(self) -> dict[str, dict[str, Any]]:
        pairs = {name: (getattr(self.a, name), getattr(self.b, name)) for name in _FIGURES}
        pairs |= {f"memory.{name}": (n, self.b.memory[name]) for name, n in self.a.memory.items()}
        return {name: {"a": a, "b": b, "ratio": b / a if a else None} for name, (a, b) in pairs.items()}

    def collectives(self) -> list[dict[str, Any]]:
        """Those whose number, size, group or time alone differs. Equal ones can be exposed differently."""
        found = _differences(_transfers(self.a), _transfers(self.b))
        return [dict(zip(("operation", "group", "subject"), key, strict=True)) | x for key, x in found]

    def placements(self) -> list[dict[str, Any]]:
        places: dict[tuple[str, Any, Any], list[str]] = defaultdict(list)
        for (place, name), x in _differences(_placements(self.a), _placements(self.b)):
            places[name, x["a"], x["b"]].append(place)
        return [{"name": name, "where": where, "a": a, "b": b} for (name, a, b), where in places.items()]

    def weights(self) -> list[dict[str, Any]]:
        """Those whose tp_dim differs."""
        a, b = ({x.name: x.tp_dim for x in report.weights} for report in (self.a, self.b))
        return [{"name": name} | x for name, x in _differences(a, b)]

    def to_dict(self) -> dict[str, Any]:
        parts = (self.fields, self.figures, self.collectives, self.placements, self.weights)
        return {"a": self.a.to_dict(), "b": self.b.to_dict()} | {part.__name__: part() for part in parts}

    def text(self, names: tuple[str, str]) -> str:
        page = Page()
        page.heading(subject(self.a))
        for side, name, report in zip("AB", names, (self.a, self.b), strict=True):
            page.line(f"{side} is {name}. {verdict(report)}")
        fields = [(name, *map(_word, x.values())) for name, x in self.fields().items()]
        page.heading(
            "Fields that differ, once resolved" if fields else "The plans are the same, once resolved."
        )
        page.table("<~<", [("", "A", "B"), *fields] * bool(fields))
        page.heading("Predicted")
        page.table("<>>>", [("", "A", "B", "B / A"), *self._figure_rows()])
        sections = (
            ("Communication that differs", "~<>>>>", _TRANSFER_COLUMNS, self._transfer_rows()),
            ("Values that backward comes by differently", "~<<", ("", "A", "B"), self._placement_rows()),
            ("Parameters that tp splits differently", "~<<", ("", "A", "B"), self._weight_rows()),
        )
        for title, sides, columns, found in sections:
            if rows := list(found):
                page.heading(title)
                page.table(sides, [columns, *rows], indent=4)
        write_notes(page, tuple(self._notes()))
        return str(page)

    def _figure_rows(self) -> Iterator[tuple[str, ...]]:
        for name, x in self.figures().items():
            label, spelled = _FIGURES.get(name) or (f"  {name.removeprefix('memory.')}", spelled_size)
            if x["a"] or x["b"]:
                yield (
                    label,
                    spelled(x["a"]),
                    spelled(x["b"]),
                    "" if x["ratio"] is None else f"{x['ratio']:.2f}",
                )

    def _transfer_rows(self) -> Iterator[tuple[str, ...]]:
        groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for x in self.collectives():
            groups[f"{x['group']} {x['operation']}"].append(x)
        for title, found in groups.items():
            yield (title,)
            for x in found:
                kinds = [(side.upper(), *_transfer(kind)) for side in "ab" for kind in x[side] or ()]
                yield from ((x["subject"] * (not row), *kind) for row, kind in enumerate(kinds))

    def _placement_rows(self) -> Iterator[tuple[str, ...]]:
        places: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        for x in self.placements():
            places[spanned(x["where"])][PLACED.get(x["a"], "-"), PLACED.get(x["b"], "-")].append(x["name"])
        for where, changes in places.items():
            yield (where,)
            yield from ((", ".join(names), *change) for change, names in changes.items())

    def _weight_rows(self) -> Iterator[tuple[str, ...]]:
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for x in self.weights():
            ways = ("whole" if x[side] is None else f"dim {x[side]}" for side in "ab")
            groups[pattern(x["name"]), *ways].append(x["name"])
        yield from ((spanned(names), *key[1:]) for key, names in groups.items())

    def _notes(self) -> Iterator[str]:
        for note in dict.fromkeys((*self.a.notes, *self.b.notes)):
            yield "A: " * (note not in self.b.notes) + "B: " * (note not in self.a.notes) + note


def _differences(a: Mapping[Key, Any], b: Mapping[Key, Any]) -> Iterator[tuple[Key, dict[str, Any]]]:
    return ((key, {"a": a.get(key), "b": b.get(key)}) for key in {**a, **b} if a.get(key) != b.get(key))


def _transfers(report: Report) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    found = defaultdict(list)
    for x in both_passes(report.collectives):
        kept = {name: getattr(x, name) for name in ("count", "bytes", "ranks", "nodes", "each_s")}
        found[x.operation, x.group, x.subject].append(kept)
    return found


def _placements(report: Report) -> dict[tuple[str, str], str]:
    return {
        (place, x.name): x.placement
        for segment in report.segments
        for place in segment.layers or (segment.name,)
        for x in segment.activations
        if x.bytes
    }


def _transfer(x: Mapping[str, Any]) -> tuple[str, ...]:
    return f"{x['count']:,}", spelled_size(x["bytes"]), f"{x['ranks']}/{x['nodes']}", seconds(x["each_s"])


def _word(value: object) -> str:
    return "none" if value is None else str(value)
