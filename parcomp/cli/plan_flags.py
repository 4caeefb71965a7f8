"""Gives a command a plan: an optional file, and a flag for each field of `Plan` that overrides it."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from parcomp.cli.terminal import say
from parcomp.errors import PlanError
from parcomp.plan import Plan
from parcomp.plan.pins import WAYS
from parcomp.plan.values import ALLOWED, meant

_PANEL = "Plan fields, which override the file"

PlanFile = Annotated[
    str | None,
    typer.Argument(
        metavar="PLAN_FILE",
        help="A plan, or an SMP v2 configuration, in TOML, YAML or JSON.",
        show_default=False,
    ),
]


@dataclasses.dataclass(frozen=True)
class Flags:
    """The plan fields that a command line sets. A mapping is given as its entries."""

    values: Mapping[str, Any]

    def over(self, path: str | None) -> Plan:
        return self.onto(Plan() if path is None else load_plan(path))

    def onto(self, plan: Plan) -> Plan:
        changes = dict(self.values)
        for name, entries in self.values.items():
            if isinstance(entries, dict):
                kept = {key: x for key, x in dict(getattr(plan, name) or {}).items() if key not in entries}
                changes[name] = kept | entries
        return dataclasses.replace(plan, **changes)


def load_plan(path: str) -> Plan:
    """What `Plan.load` has to say goes to standard error, as plain text."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        plan = Plan.load(path)
    for warning in said:
        say(*str(warning.message).split("\n"), stderr=True)
    return plan


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `flags` parameter with a flag for each field."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        texts = {field.name: arguments.pop(field.name) for field in dataclasses.fields(Plan)}
        values = {name: _value(name, text) for name, text in texts.items() if text not in (None, [])}
        command(flags=Flags(values), **arguments)

    own = [x for name, x in inspect.signature(command).parameters.items() if name != "flags"]
    return _declare(run, [*own, *map(_flag, dataclasses.fields(Plan))])


def with_plan(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `plan` parameter with the file, and adds the flags."""

    @functools.wraps(command)
    def run(*, plan_file: str | None, flags: Flags, **arguments: Any) -> None:
        command(plan=flags.over(plan_file), **arguments)

    own = inspect.signature(command).parameters.values()
    return with_flags(
        _declare(run, [_parameter("plan_file", PlanFile) if x.name == "plan" else x for x in own])
    )


def _declare(run: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    # typer reads both of these.
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _value(name: str, text: Any) -> Any:
    """What the text would mean in a file. `Plan` says what is wrong with anything else."""
    given = _entries(name, text) if isinstance(text, list) else text
    return meant(name, given, lambda remark: say(remark, style="dim", stderr=True))


def _entries(name: str, texts: list[str]) -> dict[str, str]:
    entries = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.rpartition("="))
        if not key:
            raise PlanError(f"{_spelling(name)} {text!r} is not valid. Use {_spelling(name)} 'GLOB=VALUE'.")
        if key in entries:
            raise PlanError(f"{_spelling(name)} gives {key!r} twice. Keep one.")
        entries[key] = value
    return entries


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    name, flag = field.name, _spelling(field.name)
    option = functools.partial(typer.Option, rich_help_panel=_PANEL, show_default=False)
    if isinstance(field.default, bool):
        return _parameter(name, Annotated[bool | None, option(f"{flag}/--no-{flag[2:]}")])
    if name == "split":
        help = f"Takes {' | '.join(WAYS)}. May be repeated."
        return _parameter(name, Annotated[list[str] | None, option(flag, metavar="GLOB=VALUE", help=help)])
    allowed = ALLOWED[name]
    others = {"cluster": "a preset | a file", "memory": "a size", "host_memory": "a size"}
    kinds = [*allowed.words, "a number" * (allowed.least is not None), others.get(name)]
    help = f"Takes {' | '.join(filter(None, kinds))}. Default: {str(field.default).lower()}."
    return _parameter(name, Annotated[str | None, option(flag, metavar="VALUE", help=help)])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")
