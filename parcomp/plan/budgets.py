"""Sizes in bytes, to and from text such as "38GiB"."""

import re
from decimal import Decimal

from parcomp.errors import PlanError
from parcomp.plan import limits

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(i?))?B", re.IGNORECASE | re.ASCII)


def size_in_bytes(size: int | str) -> int:
    """GB is a power of 1000, and GiB of 1024."""
    if isinstance(size, int):
        return size
    if not is_size_text(size):
        raise PlanError(f"{size!r} is not a size. Use a number of bytes, or text such as '38GiB'.")
    return _parsed(size)


def spelled_size(size: float) -> str:
    """Such as "38.0 GiB"."""
    power = next((n for n in (4, 3, 2, 1) if abs(size) >= 1024**n), 0)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} B"


def is_size_text(value: object) -> bool:
    return isinstance(value, str) and 0 < _parsed(value) <= limits.NUMBER


def _parsed(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        return 0
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)
