"""TOML, YAML and JSON, to and from plain values. A repeated key is an error in all three."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import yaml

from parcomp.errors import PlanError
from parcomp.plan import limits


class Language(NamedTuple):
    name: str
    read: Callable[[str], Any]  # raises _Invalid
    write: Callable[[dict[str, Any]], str]
    rules: str  # those that people break

    def parse(self, text: str) -> Any:
        """None for a blank text."""
        try:
            values = self.read(text) if text.strip() else None
            _check_nesting(values, max(len(text), limits.FILE_BYTES))
        except RecursionError:
            raise _too_deep() from None
        except _Invalid as error:
            cause, number = error.args
            line = text.split("\n")[number - 1].strip()
            raise PlanError(
                f"not valid {self.name}: {cause}, at line {number}: {line[:80]!r}. {self.rules}"
            ) from None
        except (ValueError, yaml.YAMLError) as error:
            raise PlanError(f"not valid {self.name}: {' '.join(str(error).split())}") from None
        return values


class _Invalid(Exception):
    """The cause, and the number of the line."""


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise PlanError(f"{key!r} is given twice. Keep one.")
        values[key] = value
    return values


def _check_nesting(values: Any, room: int) -> None:
    """Only YAML's aliases can make more values than a file has `room` for."""
    level = [values]
    for _ in range(limits.NESTING + 1):
        holders = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        if not holders:
            return
        if (room := room - sum(map(len, holders))) < 0:
            raise PlanError(f"its aliases stand for more than {limits.FILE_BYTES:,} values.")
        level = [x for holder in holders for x in holder]
    raise _too_deep()


def _too_deep() -> PlanError:
    return PlanError(f"nested more than {limits.NESTING} levels deep, which is the limit.")


def _float(text: str) -> float | str:
    """4.000 is four thousand in much of the world, so it stays text for the field to judge."""
    return text if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text) else float(text)


def _read_toml(text: str) -> Any:
    try:
        return tomllib.loads(text + "\n", parse_float=_float)  # The last line's errors then have a number.
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        raise _Invalid(cause.replace("Cannot overwrite a value", "a key is given twice"), line) from None


def _write_toml(values: Mapping[str, Any]) -> str:
    """Plain values, then tables of them. TOML spells such values as JSON does, but must escape DEL."""

    def lines(table: Mapping[str, Any]) -> str:
        plain = ((k, v) for k, v in table.items() if not isinstance(v, Mapping))
        return "".join(f"{k if re.fullmatch('[a-z0-9_]+', k) else spelt(k)} = {spelt(v)}\n" for k, v in plain)

    def spelt(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f").replace("\xa0", r"\u00a0")

    tables = (f"\n[{name}]\n{lines(table)}" for name, table in values.items() if isinstance(table, Mapping))
    return lines(values) + "".join(tables)


class _YamlLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, and reads 010 as 8, 1:30 as 90 and no as False. Not this."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        digits = node.value.replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else node.value

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        is_plain = node.value.replace(".", "").isdigit()
        return _float(node.value) if is_plain else self.construct_yaml_float(node)

    def construct_switch(self, node: yaml.ScalarNode) -> bool | str:
        return self.construct_yaml_bool(node) if node.value.lower() in ("true", "false") else node.value


_YamlLoader.add_constructor("tag:yaml.org,2002:int", _YamlLoader.construct_decimal)
_YamlLoader.add_constructor("tag:yaml.org,2002:float", _YamlLoader.construct_float)
_YamlLoader.add_constructor("tag:yaml.org,2002:bool", _YamlLoader.construct_switch)
# YAML 1.1 reads 1e3 and 1.6e3 as text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


class _YamlDumper(yaml.SafeDumper):
    """Quotes the text that `_YamlLoader` would read as a number."""

    yaml_implicit_resolvers = _YamlLoader.yaml_implicit_resolvers


def _read_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own count of lines takes in separators that editors do not show as such.
        line = text.count("\n", 0, error.problem_mark.index if error.problem_mark else 0) + 1
        raise _Invalid(", ".join(filter(None, (error.context, error.problem))), line) from None


def read_json(text: str, **hooks: Any) -> Any:
    try:
        return json.loads(text, **hooks)
    except json.JSONDecodeError as error:
        raise _Invalid(error.msg, error.lineno) from None


TOML = Language(
    "TOML",
    _read_toml,
    _write_toml,
    'A line is key = value, once for each key. Text and patterns take straight quotes: recompute = "full".',
)
YAML = Language(
    "YAML",
    _read_yaml,
    lambda values: yaml.dump(values, None, _YamlDumper, sort_keys=False),
    "A line is key: value, indented with spaces. A pattern that starts with * takes quotes.",
)
JSON = Language(
    "JSON",
    partial(read_json, object_pairs_hook=without_repeats, parse_float=_float),
    lambda values: json.dumps(values, indent=2) + "\n",
    "JSON has no comments, no comma after the last item, only double quotes, and true in lower case.",
)
