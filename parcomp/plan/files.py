"""Reads and writes the keys and values of a plan, cluster or config file."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parcomp.atomic import write_whole
from parcomp.errors import PlanError
from parcomp.plan import limits, spelling
from parcomp.plan.languages import JSON, TOML, YAML, Language

_LANGUAGES = {".toml": TOML, ".yaml": YAML, ".yml": YAML, ".json": JSON}
SUFFIXES = tuple(_LANGUAGES)


def read_fields(path: str | os.PathLike[str], kind: str = "plan") -> dict[Any, Any]:
    """The file's top-level mapping. Errors leave naming the file to the caller."""
    values = _language(path, kind).parse(read_text(path, limits.FILE_BYTES))
    if not values:
        # More often a failed copy than a wish for every default.
        raise PlanError(f"sets no field. Set one, or use {kind.title()}() for the defaults.")
    if not isinstance(values, dict):
        raise PlanError(
            f"expected a mapping from {kind} fields to values, found {reprlib.repr(values)}. "
            + _language(path, kind).rules
        )
    return values


def without_version(table: Mapping[Any, Any], newest: int) -> dict[Any, Any]:
    """The other keys, respelt. Call it before checking them, since a later version may have more."""
    values = spelling.respelt(table)
    version = spelling.whole(values.pop("version", 1))
    if type(version) is not int or version < 1:
        raise PlanError(f"version={version!r} is not valid. Use version={newest}, or leave it out.")
    if version > newest:
        raise PlanError(f"is in version {version} of the format, and this reads {newest}. Upgrade parcomp.")
    return values


def read_text(path: str | os.PathLike[str], most_bytes: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise PlanError(f"cannot be read: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise PlanError(f"larger than {most_bytes // 2**20} MiB, which is the limit. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise PlanError(f"not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    # Text pasted from a web page has no-break spaces, which look right and do not parse.
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def write_fields(path: str | os.PathLike[str], values: Mapping[str, Any], kind: str = "plan") -> None:
    """A reader sees the old file or the whole new one. TOML has no null, so None is left out of all three."""
    try:
        write_whole(path, _language(path, kind).write({k: v for k, v in values.items() if v is not None}))
    except OSError as error:
        raise PlanError(f"{os.fspath(path)}: cannot be written: {error.strerror}.") from None
    except (PlanError, UnicodeEncodeError) as error:
        raise PlanError(f"{os.fspath(path)}: {error}") from None


def _language(path: str | os.PathLike[str], kind: str) -> Language:
    if (suffix := Path(path).suffix.lower()) not in _LANGUAGES:
        raise PlanError(f"a {kind} file's name must end in one of {', '.join(SUFFIXES)}.")
    return _LANGUAGES[suffix]
