"""Reads a configuration of SageMaker's model parallel library (SMP v2) as plan fields."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from parcomp.errors import PlanError
from parcomp.plan.names import nearest
from parcomp.plan.spelling import respelt, switch, whole


class Translation(NamedTuple):
    fields: dict[str, Any]
    account: tuple[str, ...]  # what became of each key; empty for parcomp's own fields


class _Key(NamedTuple):
    field: str | None
    least: int | None  # None for a switch
    meaning: str


_KEYS = {
    "hybrid_shard_degree": _Key("shard", 0, "as in SMP, shard x tp ranks hold one copy of the model"),
    "tensor_parallel_degree": _Key("tp", 1, "the model needs no transform"),
    "context_parallel_degree": _Key("cp", 1, ""),
    "expert_parallel_degree": _Key("ep", 1, ""),
    "activation_loading_horizon": _Key("offload_horizon", 1, "it matters only where layers offload"),
    "sm_activation_offloading": _Key(
        None,
        None,
        "it picks an implementation, and turns nothing on or off. The plan's offload decides: use "
        "'activations' if your script has an offload_wrapper, or 'none' to forbid it",
    ),
    "fsdp_cache_flush_warnings": _Key(
        None, None, "the warning comes from parcomp.Monitor, and only where you make one"
    ),
    "allow_empty_shards": _Key(None, None, "uneven and empty shards always work, in checkpoints too"),
    "random_seed": _Key(None, -(2**63), "pass it as seed= to parcomp.compile"),
}
_SHARD_MEANINGS = {
    0: "without sizes that is all the ranks that tp leaves, as in SMP. With batch and seq_len it is the "
    "fastest degree that fits, so give a number to fix it",
    1: "no sharding: data ranks replicate each other",
}
# The way down from an estimator's arguments. A file may start at any level.
_KNOWN_IN = {
    "distribution": ("smdistributed", "torch_distributed", "pytorchddp"),
    "smdistributed": ("modelparallel", "dataparallel"),
    "modelparallel": ("parameters", "enabled"),
    "parameters": tuple(_KEYS),
}
_BESIDE = {
    "torch_distributed": "it is the launcher, and parcomp runs under torchrun as it is",
    "pytorchddp": "it is a launcher; use torch_distributed",
    "dataparallel": "parcomp joins a process group that your script starts on smddp. "
    "collectives='hierarchical' is its own gather across nodes",
}
_AT_THE_TOP = (*_KEYS, *_KNOWN_IN, *_BESIDE, "enabled")
_NEAR = 0.8  # of difflib's ratio, which no plan field comes to
_VERSION_1 = (
    *("partitions", "pipeline_parallel_degree", "sharded_data_parallel_degree", "ddp", "mpi", "optimize"),
    *("placement_strategy", "prescaled_batch", "shard_optimizer_state", "offload_activations"),
)


def translate(values: Mapping[Any, Any]) -> Translation:
    """SMP's keys, bare or nested, as fields. Whatever else stands beside them at the top keeps its value."""
    values = respelt(values)
    own = {key: x for key, x in values.items() if not _is_smp(key)}
    if len(own) == len(values):
        return Translation(own, ())
    fields: dict[str, Any] = {}
    account, seen = [], set()
    for key, value in _entries({key: x for key, x in values.items() if key not in own}, ""):
        if key in seen:
            raise PlanError(f"{key!r} is given twice. Keep one.")
        seen.add(key)
        field, meant, meaning = _mapped(key, value)
        if field in own:
            raise PlanError(f"{key} and {field} are the same setting. Keep one.")
        fields |= {field: meant} if field else {}
        outcome = f"{field}={meant!r}" if field else "no field"
        account.append(f"{key}={value!r} -> {outcome}{f': {meaning}' * bool(meaning)}.")
    if "shard" not in fields | own:
        account.append(f"hybrid_shard_degree is 0 by default -> shard='auto': {_SHARD_MEANINGS[0]}.")
    return Translation(fields | own, tuple(account))


def _is_smp(key: object) -> bool:
    """Also a slip in one of SMP's long names, so that the error offers the right one."""
    is_near = bool(difflib.get_close_matches(str(key), _KEYS, cutoff=_NEAR))
    return is_near or key in (*_AT_THE_TOP, *_VERSION_1)


def _entries(table: object, level: str) -> Iterator[tuple[str, Any]]:
    """The keys at and below one level."""
    if not isinstance(table, Mapping):
        raise PlanError(f"{level} is {table!r}. Use a mapping, as in an estimator's distribution.")
    known = _KNOWN_IN.get(level, _AT_THE_TOP)
    for key, value in respelt(table).items():
        if key in _VERSION_1:
            raise PlanError(
                f"{key!r} belongs to SMP v1, and only v2's configuration is read. Write plan fields instead: "
                "shard for sharded_data_parallel_degree, tp for tensor_parallel_degree, pp for partitions."
            )
        if key not in known:
            raise PlanError(
                f"{key!r} is not a key of SMP v2{f' under {level!r}' * bool(level)}; the nearest is "
                f"{nearest(key, known)!r}. The keys are {', '.join(known if level else _KEYS)}."
                + " Plan fields go at the top level."
                * bool(level)
            )
        if key in _KNOWN_IN:
            yield from _entries(value, key)
        elif key != "enabled":
            yield key, value
        elif switch(value) is not True:
            raise PlanError(
                f"modelparallel has enabled={value!r}, so SageMaker would not use its parameters. "
                "Set it to true, or write a plan."
            )


def _mapped(key: str, value: Any) -> tuple[str | None, Any, str]:
    """The field, its value, and what else there is to say."""
    if key in _BESIDE:
        return None, None, _BESIDE[key]
    field, least, meaning = _KEYS[key]
    if value is None:  # as SageMaker's SDK writes a key that is unset
        return None, None, "it is unset"
    value = switch(value) if least is None else whole(value)
    if least is None and not isinstance(value, bool):
        raise PlanError(f"{key}={value!r} is not valid. Use true or false.")
    if least is not None and (type(value) is not int or value < least):
        bound = f" from {least} up" * (least >= 0)
        raise PlanError(f"{key}={value!r} is not valid. Use a whole number{bound}.")
    if field == "shard":
        return field, value or "auto", _SHARD_MEANINGS.get(value, meaning)
    return field, value, meaning
