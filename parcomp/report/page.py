"""Lays out paragraphs and tables as plain text, and spells figures. A model's names stay text."""

import itertools
import shutil
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from parcomp.printable import printable

_NARROWEST, _WIDEST = 80, 120
_GUTTER = "  "
_NARROWEST_COLUMN = 16


class Page:
    """As wide as the terminal, within limits. Only headings and verdicts start in the first column."""

    def __init__(self) -> None:
        self._width = min(max(shutil.get_terminal_size((100, 24)).columns, _NARROWEST), _WIDEST)
        self._lines: list[str] = []

    def heading(self, text: str) -> None:
        self._lines += [""] * bool(self._lines)
        self.line(text, indent=0)

    def line(self, text: str, indent: int = 2) -> None:
        first, *rest = _wrapped(printable(text), self._width - indent, _GUTTER)
        self._lines += [" " * indent + part for part in (first, *rest)]

    def table(self, sides: str, rows: Iterable[Sequence[str]], indent: int = 2) -> None:
        """For each column "<" or ">", and "~" for the one that wraps where the page is too narrow.

        A row of one cell is a title, which stands out to the left.
        """
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, x)) for x in zip(*(row for row in cells if row[1:]), strict=True)]
        over = indent + sum(n + len(_GUTTER) for n in widths if n) - len(_GUTTER) - self._width
        if over > 0 and "~" in sides:
            wide = widths[sides.index("~")]
            widths[sides.index("~")] = max(wide - over, min(wide, _NARROWEST_COLUMN))
        for row in cells:
            if not row[1:]:
                self.line(row[0], indent - len(_GUTTER))
                continue
            wrapped = (_wrapped(x, n) if cell_len(x) > n else [x] for x, n in zip(row, widths, strict=True))
            for parts in itertools.zip_longest(*wrapped, fillvalue=""):
                padded = (_padded(x, n, side) for x, n, side in zip(parts, widths, sides, strict=True) if n)
                self._lines.append((" " * indent + _GUTTER.join(padded)).rstrip())

    def __str__(self) -> str:
        return "\n".join(self._lines)


def _wrapped(text: str, width: int, hanging: str = "") -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=hanging, break_on_hyphens=False) or [""]


def _padded(text: str, width: int, side: str) -> str:
    gap = " " * (width - cell_len(text))
    return gap + text if side == ">" else text + gap


def seconds(time: float) -> str:
    if time >= 0.9995:
        return f"{time:,.{2 if time < 10 else 1}f} s"
    return f"{time * 1e3:.3g} ms" if time >= 0.9995e-3 else f"{time * 1e6:.0f} us" if time >= 5e-7 else "0"


def rate(tokens: float) -> str:
    return f"{tokens:,.0f}" if tokens >= 100 else f"{tokens:.3g}"


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def settings(values: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{field}={'none' if value is None else value}" for field, value in values)
