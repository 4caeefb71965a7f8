"""How every format words a size, a layout, a line of source and a list of layers."""

import re

from parcomp.ir.layout import Layout, Rows, Unsplit
from parcomp.printable import printable


def amount(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def layout_words(layout: Layout | None) -> str:
    """The first word is "whole", "partial", "rows" or "split". It is empty for a layout that is not known."""
    if layout is None:
        return ""
    if isinstance(layout, Unsplit):
        return str(layout.value)
    return "rows" if isinstance(layout, Rows) else f"split {layout.dim}"


def source_line(line: str) -> str:
    """A library's file is named from its package on."""
    return printable(re.sub(r"^.*?[/\\](site|dist)-packages[/\\]", "", line))


def listing(layers: tuple[str, ...]) -> str:
    text = ", ".join(layers) if len(layers) < 3 else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"
    return printable(text)
