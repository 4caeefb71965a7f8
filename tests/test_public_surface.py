"""What users may rely on is listed in public_surface.txt. A line may be added there, and never changed."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import parcomp
import parcomp.checkpoint
from parcomp.cli.app import app
from parcomp.cli.presets import PRESETS
from parcomp.dispatch import Dispatcher
from parcomp.trace.settings import ATTACHED

PINNED = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())


def arguments(name, function):
    yield f"{name}()"
    for place, x in enumerate(inspect.signature(function).parameters.values()):
        default = "" if x.default is x.empty else f"={x.default!r}"
        where = f", at {place}" if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) else ""
        yield from [f"{name}({x.name}{default}{where})"] * (x.name != "self")


def members(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} derives from {kind.__base__.__name__}"
        return
    if kind in (parcomp.Plan, parcomp.Cluster):  # Their signature is that of a `__new__` that checks names.
        yield f"{name}()"
        yield from (f"{name}({field.name}={field.default!r})" for field in dataclasses.fields(kind))
    elif kind not in (parcomp.Report, parcomp.checkpoint.PendingSave):  # Only parcomp makes these.
        yield from arguments(name, kind)
    elif dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    inherited = dir(kind.__base__)
    for attribute in (x for x in vars(kind) if not x.startswith("_") and x not in inherited):
        if callable(member := getattr(kind, attribute)):
            yield from arguments(f"{name}.{attribute}", member)
        elif hasattr(member, "__get__"):
            yield f"{name}.{attribute}"


def flags(name, command):
    yield name
    for x in command.params:
        yield from (f"{name} {spelling}" for spelling in (*x.opts, *x.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def surface():
    exported = {name: getattr(parcomp, name) for name in (*parcomp.__all__, "Trainer")}
    exported |= {f"checkpoint.{x}": getattr(parcomp.checkpoint, x) for x in parcomp.checkpoint.__all__}
    for name, value in exported.items():
        yield from (members if inspect.isclass(value) else arguments)(f"parcomp.{name}", value)
    yield from (f"model.{name}" for name in ATTACHED)
    for name in ("num_items", "no_sync"):
        yield from arguments(f"model.{name}", getattr(Dispatcher, name))
    source = "".join(path.read_text() for path in Path(parcomp.__file__).parent.rglob("*.py"))
    yield from (f"variable {name}" for name in re.findall(r'"(PARCOMP_\w+)"', source))
    yield from (f"preset {name}" for name in PRESETS)
    yield from flags("$ parcomp", typer.main.get_command(app))


def test_nothing_that_was_public_is_gone():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - PINNED) == []
