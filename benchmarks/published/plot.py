"""Draws predicted against published throughput as an SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.published.pricing import Priced
from benchmarks.published.runs import ABLATION, AXES, FITTED, FOUNDRY, LENGTH, OTHERS, OWN, SCALING

# Okabe and Ito's colours, which readers with any kind of colour vision tell apart.
_COLOURS = {
    FOUNDRY: "#0072b2",
    SCALING: "#d55e00",
    ABLATION: "#e69f00",
    LENGTH: "#cc79a7",
    OTHERS: "#009e73",
    AXES: "#56b4e9",
    OWN: "#000000",
}
_CREDIT = (
    "Data: AWS's post on its SageMaker model parallel library (2024); mosaicml/llm-foundry (Apache-2.0);",
    "pytorch/torchtitan (BSD-3); Korthikanti et al. (2022). Predictions are simulated.",
)
_LEFT, _TOP, _SIDE = 70, 50, 520
_TICKS = (20, 30, 50, 70, 100, 150, 200, 300, 500)
_LOWEST, _HIGHEST, _BAND = 20, 600, 1.1


def plot(priced: Sequence[Priced]) -> str:
    """In TFLOP/s as AWS counts them, which brings models of all sizes near each other."""
    width, height, middle = _LEFT + _SIDE + 30, _TOP + _SIDE + 95, _SIDE / 2
    band = [(_LOWEST, _LOWEST), (_LOWEST, _LOWEST * _BAND), (_HIGHEST / _BAND, _HIGHEST)]
    band += [(_HIGHEST, _HIGHEST), (_HIGHEST, _HIGHEST / _BAND), (_LOWEST * _BAND, _LOWEST)]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(
            _LEFT, 30, "TFLOP/s for each GPU (6 × parameters × tokens/s); the band is 10%", 'font-size="15"'
        ),
        f'<polygon points="{" ".join(f"{_x(x)},{_y(y)}" for x, y in band)}" fill="#eeeeee"/>',
        *_axes(),
        _text(_LEFT + middle, _TOP + _SIDE + 40, "Published", 'text-anchor="middle"'),
        _text(
            0, 0, "Predicted", f'text-anchor="middle" transform="translate(24 {_TOP + middle}) rotate(-90)"'
        ),
    ]
    tables = {table: found for table in _COLOURS if (found := [x for x in priced if x.run.table == table])}
    parts.append(_text(_LEFT + 14, _TOP + 22, "Mean error. Hollow runs are not in the fit."))
    for place, (table, found) in enumerate(tables.items()):
        for x in found:
            work = 6 * x.parameters * x.tokens / 1e12
            parts.append(_dot(_x(work / x.published_s), _y(work / x.predicted_s()), table))
        mean, y = sum(abs(x.error()) for x in found) / len(found), _TOP + 42 + 20 * place
        label = f"{table} ({len(found)}): {mean:.1%}"
        parts += [_dot(_LEFT + 18, y - 4, table), _text(_LEFT + 30, y, label)]
    for place, line in enumerate(_CREDIT):
        parts.append(_text(_LEFT, _TOP + _SIDE + 66 + 15 * place, line, 'font-size="10.5" fill="#555555"'))
    return "\n".join([*parts, "</svg>\n"])


def _axes() -> Iterator[str]:
    right, bottom = _LEFT + _SIDE, _TOP + _SIDE
    yield f'<path d="M{_LEFT} {bottom}L{right} {_TOP}" stroke="#999999"/>'
    yield f'<rect x="{_LEFT}" y="{_TOP}" width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#555555"/>'
    for tick in _TICKS:
        yield f'<path d="M{_x(tick)} {bottom}v5M{_LEFT} {_y(tick)}h-5" stroke="#555555"/>'
        yield _text(_x(tick), bottom + 20, str(tick), 'text-anchor="middle"')
        yield _text(_LEFT - 9, _y(tick) + 4, str(tick), 'text-anchor="end"')


def _along(tflops: float) -> float:
    """A point beyond the axes is drawn on their edge."""
    return _SIDE * min(max(math.log(tflops / _LOWEST, _HIGHEST / _LOWEST), 0), 1)


def _x(tflops: float) -> float:
    return round(_LEFT + _along(tflops), 1)


def _y(tflops: float) -> float:
    return round(_TOP + _SIDE - _along(tflops), 1)


def _dot(x: float, y: float, table: str) -> str:
    fill = _COLOURS[table] if table in FITTED else "none"
    return f'<circle cx="{x}" cy="{y}" r="3.5" fill="{fill}" fill-opacity="0.6" stroke="{_COLOURS[table]}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words, quote=False)}</text>'
