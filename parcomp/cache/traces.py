"""Finds a call's trace in the cache, or has it made and files it. Whatever goes wrong here is a miss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from parcomp.cache import notices
from parcomp.cache.fingerprint import Fingerprints
from parcomp.cache.folder import Folder, Uncacheable, log
from parcomp.cache.graphs import decode_trace, encode_trace
from parcomp.cache.key import trace_key
from parcomp.cache.recording import Recording, still_hold, users_part
from parcomp.cache.structures import decode, decode_tree, encode, encode_tree
from parcomp.cache.symbols import Misfit
from parcomp.ir.graph import placeholders
from parcomp.ir.program import Trace
from parcomp.trace.capture import set_up
from parcomp.trace.export import Around
from parcomp.trace.signature import Call, Fixed, Returned

Traced = tuple[Trace, Returned]
Capture = Callable[[nn.Module, Call, torch.dtype, Around], Traced]

# By the fake mode, which a trace shares with all that is made of it.
_identities: WeakKeyDictionary[object, str] = WeakKeyDictionary()
_is_pricing = ContextVar("is_pricing", default=False)


@contextmanager
def pricing() -> Iterator[None]:
    """Promises that no trace made inside will train a model, so that any entry may serve.

    No fingerprint can see all that arbitrary Python depends on. Elsewhere an entry serves only if nothing
    but the libraries that `owners.py` names took part in it.
    """
    token = _is_pricing.set(True)
    try:
        yield
    finally:
        _is_pricing.reset(token)


def identity(trace: Trace) -> str | None:
    """Equal in every process for traces of one entry. None for a trace that cannot be cached."""
    return _identities.get(trace.symbols.mode)


def cached(capture: Capture, model: nn.Module, call: Call, compute: torch.dtype) -> Traced:
    if (folder := Folder.chosen()) is None:
        return capture(model, call, compute, nullcontext)
    title = type(model).__name__
    set_up(model)
    try:
        fingerprints = Fingerprints()
        key = trace_key(model, call, compute, fingerprints)
        found = _find(folder, key, call, fingerprints)
    except Exception as error:
        log.info("%s is not cached: %s", title, _cause(error))
        found = key = None
    if found is not None:
        log.info("%s's trace is from the cache", title)
        notices.repeat(found[1])
        return found[0]
    if key is None:
        return capture(model, call, compute, nullcontext)

    recording = Recording()
    with notices.collecting() as warned:
        trace, returned = capture(model, call, compute, recording.watching)
    try:
        fingerprints = Fingerprints()
        if trace_key(model, call, compute, fingerprints) != key:
            raise Uncacheable("tracing it changes something that it holds")
        dependencies = recording.dependencies(fingerprints)
        _check_constants(trace, fingerprints)
        entry = {
            "dependencies": dependencies,
            "trace": encode_trace(trace),
            "leaves": [leaf and [encode(leaf.value)] for leaf in returned.leaves],
            "structure": encode_tree(returned.structure),
            "warnings": warned,
        }
        _identities[trace.symbols.mode] = folder.add("traces", key, entry).name
    except Exception as error:
        log.info("%s is not cached: %s", title, _cause(error))
    return trace, returned


def _check_constants(trace: Trace, fingerprints: Fingerprints) -> None:
    """A tensor that the skeleton did not copy is read in place, so a later write to it can count."""
    outside = {id(tensor.untyped_storage()) for tensor in fingerprints.tensors}
    for source in (node.meta["source"] for node in placeholders(trace.graph)):
        if source.constant is not None and id(source.constant.untyped_storage()) in outside:
            raise Uncacheable("it reads a tensor that is no attribute of the model")


def _find(folder: Folder, key: str, call: Call, fingerprints: Fingerprints) -> tuple[Traced, Any] | None:
    held = fingerprints.users
    for path, entry in folder.entries("traces", key):
        try:
            if not _is_pricing.get() and (part := held or users_part(entry["dependencies"])):
                raise Misfit(f"it is for pricing alone, since {part} takes part")
            if changed := still_hold(entry["dependencies"], fingerprints):
                raise Misfit(f"{changed} has changed")
            leaves = tuple(leaf and Fixed(decode(leaf[0])) for leaf in entry["leaves"])
            traced = decode_trace(entry["trace"], call), Returned(leaves, decode_tree(entry["structure"]))
        except Exception as error:
            log.info("%s does not serve: %s", path.name, _cause(error))
        else:
            folder.mark_used(path)
            _identities[traced[0].symbols.mode] = path.name
            return traced, entry["warnings"]
    return None


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Uncacheable | Misfit) else repr(error)
