"""The name under which a call's traces are filed: all that is known before the model runs."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parcomp.cache.fingerprint import Fingerprints
from parcomp.cache.folder import Uncacheable
from parcomp.cache.owners import is_guard
from parcomp.cache.structures import describe_tree
from parcomp.torch_private import active_modes
from parcomp.trace import huggingface
from parcomp.trace.export import shaped_like_main, varying
from parcomp.trace.signature import Call
from parcomp.trace.skeleton import own_attributes

_VERSIONED = ("torch", "sympy", "numpy")
# These have no part in a forward.
_IGNORED = huggingface.BOOKKEEPING | {
    *(
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    ),
    *("_non_persistent_buffers_set", "_flat_weight_refs"),
}


def _own_source() -> str:
    root, found = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(root.rglob("*.py")):
        with contextlib.suppress(OSError):
            found.update(f"{file.relative_to(root)}\0".encode() + hashlib.sha256(file.read_bytes()).digest())
    return found.hexdigest()


# Read while parcomp is imported, since its files may change under a running process.
_SOURCE = _own_source()


def trace_key(model: nn.Module, call: Call, compute: torch.dtype, fingerprints: Fingerprints) -> str:
    known = _versions(), _torch_state(), compute, _signature(call), model
    return fingerprints.of(known, copied=_stand_ins(model))


def _versions() -> object:
    """Every installed package counts, since libraries choose their path by which others are there."""
    installed = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            installed |= {
                name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))
            }
    loaded = [str(sys.modules[name].__version__) for name in _VERSIONED]
    return _SOURCE, sys.version, sys.flags.optimize, loaded, torch.version.git_version, sorted(installed)


def _torch_state() -> object:
    if modes := [name for name in active_modes() if name != "DeviceContext"]:
        raise Uncacheable(f"it is traced under a {modes[0]}")
    cuda = torch.backends.cuda
    return (
        # Any tensor's methods, and the functions that torch's own functions call.
        *(torch.Tensor, torch, nn.functional),
        *(torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        *(torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled(), _matmul_precision()),
        *(cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), torch.backends.cudnn.enabled),
    )


def _matmul_precision() -> str | None:
    with contextlib.suppress(RuntimeError):  # torch will not say once its old and new switches are mixed.
        return torch.get_float32_matmul_precision()
    return None


def _signature(call: Call) -> object:
    """The sizes that may vary are left to an entry's guards. Which ones may is part of the key, so that a
    rank that finds an entry has the graph that its neighbour traces.
    """
    grad = torch.is_grad_enabled()
    tensors = [
        (t.dtype, grad and t.requires_grad, [None if dim in dims else n for dim, n in enumerate(t.shape)])
        for t, dims in zip(call.tensors, varying(call), strict=True)
    ]
    plain = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in call.leaves]
    return describe_tree(call.structure), call.names, plain, tensors, shaped_like_main(call)


def _stand_ins(model: nn.Module) -> dict[int, Any]:
    """The model as its skeleton will be: without the values of its weights, or what compile added."""
    found: dict[int, Any] = {id(b): ("buffer", tuple(b.shape), b.dtype) for b in model.buffers()}
    found |= {id(p): ("parameter", tuple(p.shape), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        attributes = own_attributes(module) if module is model else vars(module)
        kept = {name: x for name, x in attributes.items() if name not in _IGNORED and not is_guard(x)}
        found[id(module)] = type(module), kept
    return found
