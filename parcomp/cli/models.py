"""Resolves a command's MODEL: a preset, a folder or config file, a factory, or a Hugging Face id."""

import copy
import difflib
import json
import logging
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parcomp.cli.presets import PRESETS
from parcomp.errors import ParcompError

if TYPE_CHECKING:
    from parcomp.verify.sources import Configured, Source

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help=f"A preset ({', '.join(PRESETS)}), a Hugging Face id, a folder, a config.json, "
        "or package.module:factory.",
        show_default=False,
    ),
]

_LARGEST_CONFIG = 16 * 2**20
_LOCAL_IMPLEMENTATIONS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


def resolve_model(name: str, note: Callable[[str], None]) -> "Source":
    if name.lower() in PRESETS:
        if os.path.exists(name):
            note(f"{name} is the preset. For the path of that name, write ./{name}.")
        return _configured(name, copy.deepcopy(PRESETS[name.lower()]), note)
    if os.path.exists(name):
        path = os.path.join(name, "config.json") if os.path.isdir(name) else name
        return _configured(path, _read_config(path), note)
    if factory := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name):
        from parcomp.verify.sources import Factory

        return Factory(factory[1], factory[2], os.getcwd())
    return _configured(name, _read_config(_download_config(name)), note)


def _download_config(name: str) -> str:
    (nearest,) = difflib.get_close_matches(name.lower().rpartition("/")[2], PRESETS, n=1, cutoff=0)
    advice = (
        f"The nearest preset is {nearest}. MODEL may also be a Hugging Face id (owner/name), a folder, "
        "a config.json or package.module:factory."
    )
    misspelt = "/" not in name and difflib.get_close_matches(name.lower(), PRESETS, cutoff=0.8)
    if misspelt or name.lower().endswith(".json") or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ParcompError(f"{name!r} is no preset, file or folder. {advice}")

    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return hf_hub_download(name, "config.json")
    except errors.GatedRepoError:
        raise ParcompError(f"{name} is gated. Accept its terms and run `hf auth login`. {advice}") from None
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        status = status or getattr(getattr(error, "response", None), "status_code", None)
        cause = f"has no config for it (HTTP {status})" if status else "cannot be reached"
        raise ParcompError(
            f"{name!r} is no preset, file or folder, and Hugging Face {cause}. {advice}"
        ) from None


def _read_config(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_CONFIG + 1)
        if len(data) > _LARGEST_CONFIG:
            raise ParcompError(f"{path} is too large to be a config.json. Name the model's folder.")
        values = json.loads(
            data, object_pairs_hook=_without_repeats
        )  # From bytes, json detects the encoding.
    except OSError as error:
        raise ParcompError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ParcompError(f"{path} is not a config.json: {error}. MODEL comes before PLAN_FILE.") from None
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise ParcompError(f"{path} has no model_type, so it is not the config of a transformers model.")
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> Any:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    # This is how transformers writes infinities and NaN.
    return float(values["__float__"]) if list(values) == ["__float__"] else values


def _configured(origin: str, values: dict[str, Any], note: Callable[[str], None]) -> "Configured":
    """Only classes of the installed transformers are looked up, so remote code has no way in."""
    import transformers

    from parcomp.verify.sources import Configured
    from parcomp.verify.tasks import usual_architecture

    kind = values["model_type"]
    unknown = f"{origin}: transformers {transformers.__version__} has no model of type {kind!r}"
    remedy = "and remote code is never run. Upgrade it, or build the model in a package.module:factory."
    if kind not in transformers.CONFIG_MAPPING:
        raise ParcompError(f"{unknown}, {remedy}")
    _keep_local(values, note)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(values)
        named = (config.architectures or [None])[0]
        architecture = getattr(transformers, named, None) if named else None
        if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
            architecture = getattr(transformers, usual_architecture(kind) or "", None)
    except Exception as error:
        raise ParcompError(f"{origin}: {type(error).__name__}: {str(error).strip()}") from error
    if architecture is None:
        raise ParcompError(f"{unknown}, {remedy}")
    if "auto_map" in values or named not in (None, architecture.__name__):
        note(f"Using transformers' {architecture.__name__}: the config names other code, which is not run.")
    return Configured(architecture, config)


def _keep_local(values: dict[str, Any], note: Callable[[str], None]) -> None:
    """An attention or experts implementation can be the name of a repository, whose code would be run."""
    for key, value in list(values.items()):
        if re.fullmatch(r"_?(attn|experts)_implementation(_internal)?", key):
            if value not in _LOCAL_IMPLEMENTATIONS:
                note(f"{key}={values.pop(key)!r} is left out: using transformers' default.")
        elif isinstance(value, dict):
            _keep_local(value, note)
