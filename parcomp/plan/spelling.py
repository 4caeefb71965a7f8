"""What a key, a number or a switch means as people type it. Anything else is left for its field to refuse."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from parcomp.errors import PlanError

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[-+]?[0-9]{1,30}(_[0-9]{1,30}){0,9}"
_GROUPED = r"[1-9][0-9]{0,2}(,[0-9]{3}){1,9}"
_EXPONENT = r"[0-9]{1,30}(\.[0-9]{1,30})?[eE][-+]?[0-9]{1,2}"


def respelt(table: Mapping[Any, Any]) -> dict[Any, Any]:
    """With `Seq-Len` as `seq_len`."""
    typed: dict[Any, Any] = {}
    for key in table:
        name = re.sub(r"[-\s]", "_", word(key)) if isinstance(key, str) else key
        if typed.setdefault(name, key) is not key:
            raise PlanError(f"{name!r} is given twice, as {typed[name]!r} and {key!r}. Keep one.")
    return {name: table[key] for name, key in typed.items()}


def word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def switch(value: Any) -> Any:
    return _SWITCHES.get(word(value), value) if isinstance(value, str) else value


def whole(value: Any) -> Any:
    """8 for "8", 8.0 and "8e0". Not for "8.000", whose point may group thousands."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(rf"({_DIGITS}|{_GROUPED})(\.00?)?|{_EXPONENT}", value.strip()):
        number = Fraction(re.sub("[,_]", "", value))
        return int(number) if number.denominator == 1 else value
    return value


def real(value: Any) -> Any:
    """Not for "1,600", whose comma may be a decimal one."""
    is_number = isinstance(value, str) and re.fullmatch(rf"{_DIGITS}(\.[0-9]+)?|{_EXPONENT}", value.strip())
    return float(value) if is_number else value
