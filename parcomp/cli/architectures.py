"""Finds the classes that a config names: transformers' own or, where the user allows it, the model's."""

import copy
import re
from collections.abc import Callable
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from parcomp.cli.configs import check_spelling, tables
from parcomp.errors import ParcompError
from parcomp.plan.names import nearest
from parcomp.pretrained.isolation import without_prompts
from parcomp.verify.sources import Configured
from parcomp.verify.tasks import usual_architecture

_LOCAL_IMPLEMENTATIONS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


def configure(
    origin: str, values: dict[str, Any], note: Callable[[str], None], trusted: str | None = None
) -> Configured:
    """`trusted` is the folder or repository whose code may run. Without it, none has a way in."""
    values = _with_local_kernels(values, note)
    try:
        with without_prompts():
            is_remote = trusted is not None and _remote_models(values)
            found = _remote(values, trusted, note) if is_remote else _installed(values, note)
    except ParcompError as error:
        raise ParcompError(f"{origin}: {error}") from None
    except (Exception, SystemExit) as error:
        raise ParcompError(f"{origin}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    check_spelling(origin, values, found.config, note)
    return found


def _installed(values: dict[str, Any], note: Callable[[str], None]) -> Configured:
    config = _installed_config(values)
    named = (config.architectures or [None])[0]
    architecture = getattr(transformers, named, None) if named else None
    if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
        architecture = getattr(transformers, usual_architecture(values["model_type"]) or "", None)
    if architecture is None:
        raise _unknown(values)
    if _remote_models(values):
        note(f"Using transformers' {architecture.__name__}: the model's own code needs --trust-remote-code.")
    elif named not in (None, architecture.__name__):
        note(f"Using transformers' {architecture.__name__}: it has no model {named!r}.")
    return Configured(architecture, config)


def _installed_config(values: dict[str, Any]) -> Any:
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        raise _unknown(values)
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def _unknown(values: dict[str, Any]) -> ParcompError:
    kind = values["model_type"]
    lack = f"transformers {transformers.__version__} has no model of type {kind!r}"
    if _remote_models(values):
        return ParcompError(
            f"{lack}. It brings its own code: read that, and pass --trust-remote-code to run it."
        )
    others = set(transformers.CONFIG_MAPPING) - {kind}
    return ParcompError(
        f"{lack}; the nearest is {nearest(kind, others)!r}. For a newer one, upgrade transformers, or "
        "build the model in a package.module:factory."
    )


def _remote(values: dict[str, Any], place: Any, note: Callable[[str], None]) -> Configured:
    """The class in `architectures`, or else the causal language model, or else the first."""
    models, named = _remote_models(values), values.get("architectures") or []
    fallback = models.get("AutoModelForCausalLM") or next(iter(models.values()))
    chosen = next((x for x in models.values() if x.rpartition(".")[2] in named), fallback)
    note(f"Running the model's own code: {chosen}.")
    if own := values["auto_map"].get("AutoConfig"):
        config = get_class_from_dynamic_module(own, place).from_dict(copy.deepcopy(values))
    else:
        config = _installed_config(values)
    return Configured(get_class_from_dynamic_module(chosen, place), config)


def _remote_models(values: dict[str, Any]) -> dict[str, str]:
    return {k: x for k, x in (values.get("auto_map") or {}).items() if k.startswith("AutoModel")}


def _with_local_kernels(values: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """An attention or experts implementation can be the name of a repository, whose code would be run."""
    values = copy.deepcopy(values)
    for table in tables(values):
        for key in [x for x in table if re.fullmatch(r"_?(attn|experts)_implementation(_internal)?", x)]:
            if table[key] not in _LOCAL_IMPLEMENTATIONS:
                note(f"{key}={table.pop(key)!r} is left out: using transformers' default.")
    return values
