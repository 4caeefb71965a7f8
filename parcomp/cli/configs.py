"""Reads a transformers config.json, and catches the slips that transformers would pass over."""

import difflib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from parcomp.errors import ParcompError, PlanError
from parcomp.plan import limits
from parcomp.plan.files import read_text
from parcomp.plan.languages import JSON, read_json, without_repeats

_COUNTS_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_NEAR = 0.9  # of difflib's ratio: a letter or two in a long name


def read_config(path: str) -> dict[str, Any]:
    language = JSON._replace(read=partial(read_json, object_pairs_hook=_object))
    text = ""
    try:
        values = language.parse(text := read_text(path, limits.CONFIG_BYTES))
    except PlanError as error:
        is_plan = text.strip() and "model_type" not in text
        raise ParcompError(f"{path}: {error}{' MODEL comes before PLAN_FILE.' * bool(is_plan)}") from None
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        lack = "is empty" if values is None else "has no model_type"
        raise ParcompError(f"{path} {lack}, so it is not the config of a transformers model.")
    for key, value in ((key, x) for table in tables(values) for key, x in table.items()):
        counts = (value if isinstance(value, list) else [value]) if _COUNTS_LAYERS.fullmatch(key) else []
        if any(isinstance(n, int) and n > limits.LAYERS for n in counts):
            raise ParcompError(f"{path}: {key}={value} is beyond the limit of {limits.LAYERS:,} layers.")
        if key == "rope_theta" and isinstance(value, str):  # transformers checks the types of the others
            raise ParcompError(f"{path}: {key}={value!r} is not valid. Use a number, without quotes.")
    return values


def tables(values: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object, the outer ones first."""
    if isinstance(values, dict):
        yield values
    if isinstance(values, dict | list):
        for inner in values.values() if isinstance(values, dict) else values:
            yield from tables(inner)


def check_spelling(origin: str, given: dict[str, Any], config: Any, note: Callable[[str], None]) -> None:
    """transformers keeps any key, so a misspelt size would leave its default, such as 32 layers, in force.

    Published configs are full of keys that no code reads. So only one that is nearly a missing one counts.
    """
    held = vars(config)
    named = {config.attribute_map.get(key, key) for key in given}
    defaults = [name for name in held if name not in named and not name.startswith("_")]
    for key, value in given.items():
        if isinstance(value, dict) and hasattr(held.get(key), "attribute_map"):
            check_spelling(origin, value, held[key], note)
        if key not in held or hasattr(type(config), key) or key in _declared(config):
            continue
        for field in difflib.get_close_matches(key.lower().replace("-", "_"), defaults, 1, _NEAR):
            slip = f"{key!r} is not a field of {type(config).__name__}; the nearest is {field!r}"
            if type(held[field]) is int and not field.endswith("_id"):
                raise ParcompError(f"{origin}: {slip}, which would be {held[field]}. Set that.")
            note(f"{slip}, which stays {held[field]!r}.")


def _declared(config: Any) -> set[str]:
    return {name for kind in type(config).__mro__ for name in vars(kind).get("__annotations__", ())}


def _object(pairs: list[tuple[str, Any]]) -> Any:
    values = without_repeats(pairs)
    # This is how transformers writes infinities and NaN.
    return float(str(values["__float__"])) if list(values) == ["__float__"] else values
