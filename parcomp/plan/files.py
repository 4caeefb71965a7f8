"""Read and write the keys and values of a plan or cluster file: TOML, YAML or JSON."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from parcomp.atomic import write_whole
from parcomp.errors import PlanError


def read_fields(path: str | os.PathLike[str], kind: str = "plan") -> dict[Any, Any]:
    """The file's top-level mapping. Errors leave naming the file to the caller."""
    language, parse, _ = _format(Path(path), kind)
    text = _read_text(Path(path))
    try:
        values = parse(text)
    except (ValueError, yaml.YAMLError) as error:
        raise PlanError(f"not valid {language}: {error}") from None
    if not values:
        # More often a failed copy than a wish for every default.
        raise PlanError(f"sets no field. Set one, or use {kind.title()}() for the defaults.")
    if not isinstance(values, dict):
        raise PlanError(f"expected a mapping from {kind} fields to values, found {values!r}.")
    return values


def write_fields(path: str | os.PathLike[str], values: Mapping[str, Any], kind: str = "plan") -> None:
    """A reader sees the old file or the whole new one. TOML has no null, so None is left out of all three."""
    try:
        text = _format(Path(path), kind).write({k: v for k, v in values.items() if v is not None})
        write_whole(path, text)
    except OSError as error:
        raise PlanError(f"{os.fspath(path)}: cannot be written: {error.strerror}.") from None
    except PlanError as error:
        raise PlanError(f"{os.fspath(path)}: {error}") from None


def _format(path: Path, kind: str) -> "_Format":
    if path.suffix.lower() not in _FORMATS:
        raise PlanError(f"a {kind} file's name must end in one of {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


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
# YAML 1.1 reads 1e3 and 1.6e3 as text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


class _YamlDumper(yaml.SafeDumper):
    """Quotes the text that `_YamlLoader` would read as a number."""

    yaml_implicit_resolvers = _YamlLoader.yaml_implicit_resolvers


def _parse_toml(text: str) -> Any:
    try:
        return tomllib.loads(text + "\n")  # Without a final newline, an error there has no line number.
    except tomllib.TOMLDecodeError as error:
        raise ValueError(str(error).replace("Cannot overwrite a value", "a key is given twice")) from None


def _write_toml(values: Mapping[str, Any]) -> str:
    """Plain values, then tables of them. TOML spells such values as JSON does, but must escape DEL."""

    def lines(table: Mapping[str, Any]) -> str:
        plain = ((k, v) for k, v in table.items() if not isinstance(v, Mapping))
        return "".join(f"{k if re.fullmatch('[a-z0-9_]+', k) else spelt(k)} = {spelt(v)}\n" for k, v in plain)

    def spelt(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f").replace("\xa0", r"\u00a0")

    tables = (f"\n[{name}]\n{lines(table)}" for name, table in values.items() if isinstance(table, Mapping))
    return lines(values) + "".join(tables)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


class _Format(NamedTuple):
    language: str
    parse: Callable[[str], Any]
    write: Callable[[dict[str, Any]], str]


_YAML = _Format("YAML", _parse_yaml, lambda values: yaml.dump(values, None, _YamlDumper, sort_keys=False))
_FORMATS = {
    ".toml": _Format("TOML", _parse_toml, _write_toml),
    ".yaml": _YAML,
    ".yml": _YAML,
    ".json": _Format("JSON", _parse_json, lambda values: json.dumps(values, indent=2) + "\n"),
}
SUFFIXES = tuple(_FORMATS)
