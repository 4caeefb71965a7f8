"""Read the keys and values of a plan file: TOML, YAML or JSON."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from parcomp.errors import PlanError


def read_fields(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """The file's top-level mapping. Errors leave naming the file to the caller."""
    path = Path(path)
    if path.suffix.lower() not in _FORMATS:
        raise PlanError(f"a plan file's name must end in one of {', '.join(_FORMATS)}.")
    language, parse = _FORMATS[path.suffix.lower()]
    text = _read_text(path)
    try:
        values = parse(text)
    except (ValueError, yaml.YAMLError) as error:
        raise PlanError(f"not valid {language}: {error}") from None
    if not values:
        # More often a failed copy than a wish for every default.
        raise PlanError("sets no field. Set one, or use Plan() for the defaults.")
    if not isinstance(values, dict):
        raise PlanError(f"expected a mapping from plan fields to values, found {values!r}.")
    return values


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PlanError(f"cannot be read: {error.strerror}.") from None
    # Windows editors and PowerShell write byte-order marks, which none of the parsers expects.
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PlanError(f"not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    # Text pasted from a web page has no-break spaces, which look right and do not parse.
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise PlanError(f"{key!r} is given twice. Keep one.")
        values[key] = value
    return values


class _YamlLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, and reads 010 as 8 and 1:30 as 90. This does neither."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        digits = node.value.replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else node.value


_YamlLoader.add_constructor("tag:yaml.org,2002:int", _YamlLoader.construct_decimal)


def _parse_toml(text: str) -> Any:
    try:
        return tomllib.loads(text + "\n")  # Without a final newline, an error there has no line number.
    except tomllib.TOMLDecodeError as error:
        raise ValueError(str(error).replace("Cannot overwrite a value", "a key is given twice")) from None


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


_FORMATS: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".toml": ("TOML", _parse_toml),
    ".yaml": ("YAML", _parse_yaml),
    ".yml": ("YAML", _parse_yaml),
    ".json": ("JSON", _parse_json),
}
