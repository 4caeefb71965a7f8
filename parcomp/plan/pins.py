"""The plan's `split` field: patterns of module names, and how each match is to be split."""

from collections.abc import Iterator, Mapping
from typing import Any

from parcomp.errors import PlanError

WAYS = ("none", "column", "row")


class Pins(Mapping[str, str]):
    """Immutable, as a plan is. Order matters, since a later pattern overrides an earlier one."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self._ways: dict[str, str] = {}
        for pattern, way in _flattened(given):
            if way not in WAYS:
                raise PlanError(f"split gives {way!r} for {pattern!r}. Use 'none', 'column' or 'row'.")
            if pattern in self._ways:
                raise PlanError(f"split names {pattern!r} twice. Keep one.")
            self._ways[pattern] = way

    def __getitem__(self, pattern: str) -> str:
        return self._ways[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ways)

    def __len__(self) -> int:
        return len(self._ways)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._ways)


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads the unquoted key model.layers.0 as nested tables, and YAML reads 0 as a number."""
    for key, value in given.items():
        if isinstance(key, bool) or not isinstance(key, str | int):
            raise PlanError(f"split has the key {key!r}. Use a module's name, or a pattern such as '*.mlp'.")
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
