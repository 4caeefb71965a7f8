"""Resolves a command's MODEL: a preset, a folder or config file, a factory, or a Hugging Face id."""

import difflib
import logging
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from parcomp.cli.configs import read_config
from parcomp.cli.presets import PRESETS
from parcomp.errors import ParcompError

if TYPE_CHECKING:
    from parcomp.verify.sources import Source

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help=f"A preset ({', '.join(PRESETS)}), a Hugging Face id, a folder, a config.json, "
        "or package.module:factory.",
        show_default=False,
    ),
]
TrustFlag = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code that comes with the model's config.json."),
]


def resolve_model(name: str, note: Callable[[str], None], trust_remote_code: bool = False) -> "Source":
    origin = place = name
    if name.lower() in PRESETS:
        if os.path.exists(name):
            note(f"{name} is the preset. For the path of that name, write ./{name}.")
        values = PRESETS[name.lower()]
    elif os.path.exists(name):
        origin = os.path.join(name, "config.json") if os.path.isdir(name) else name
        values, place = read_config(origin), os.path.dirname(os.path.abspath(origin))
    elif factory := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name):
        from parcomp.verify.sources import Factory

        return Factory(factory[1], factory[2], os.getcwd())
    else:
        values = read_config(_download_config(name))

    from parcomp.cli.architectures import configure

    return configure(origin, values, note, place if trust_remote_code else None)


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
