"""Runs torch.export on a weightless copy of a model, and turns each way it can fail into a TraceError."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from parcomp.errors import TraceError
from parcomp.ir.graph import untraceable
from parcomp.ir.sizes import SYMBOLIC, Dimension, Symbols
from parcomp.torch_private import make_fake_inputs
from parcomp.trace import huggingface, origin
from parcomp.trace.attention import Unrecognised
from parcomp.trace.effects import Effects
from parcomp.trace.functions import following_functions
from parcomp.trace.signature import PLAIN, Call, Fixed, Returned, flatten_output
from parcomp.trace.watch import Refused, Watch, is_data_dependent

Around = Callable[[], contextlib.AbstractContextManager[None]]

DATA_DEPENDENT = (
    "it reads a tensor's values in Python, to branch on them or to find a size, and a graph cannot follow "
    "that. Use torch.where or a mask, or pass the choice as a plain argument."
)


class Findings:
    """What one run of the model showed, beside its graph."""

    dimensions: tuple[Dimension, ...]
    returned: Returned
    output_names: list[str]
    outsiders: set[torch.UntypedStorage]  # the memory of the parameters that it met and that are not its own


class _Flat(nn.Module):
    """The model as a function from a flat list of tensors to another."""

    def __init__(self, model: nn.Module, run: Any) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.run(self.model, tensors))


def export(
    copy: nn.Module, call: Call, compute: torch.dtype, around: Around
) -> tuple[ExportedProgram, Findings]:
    findings = Findings()

    def run(model: nn.Module, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        findings.dimensions = _dimensions(call, tensors)
        _share_sizes(call, tensors)
        args, kwargs = call.with_tensors(tensors)
        effects, watch = Effects(copy, (args, kwargs)), Watch(compute)
        # `forward`, since the model's own hooks still run around the compiled call.
        with (
            watch,
            following_functions(compute),
            huggingface.forgetting_guesses(copy),
            huggingface.as_in_eager(copy),
            around(),
        ):
            output = model.forward(*args, **kwargs)
        results = _results(output, findings)
        watch.check(results)
        findings.outsiders = watch.outsiders
        _forget_idle_autocast()
        return effects.settle(results)

    try:
        # torch prints the partial graph when it fails.
        with contextlib.redirect_stderr(io.StringIO()):
            exported = torch.export.export(
                _Flat(copy, run), (_examples(call),), dynamic_shapes=_dynamic_shapes(call), strict=False
            )
    except (Unrecognised, TraceError):
        raise
    except Exception as error:
        raise untraceable(*origin.of_error(error, copy), _cause(error)) from error
    return exported, findings


def _forget_idle_autocast() -> None:
    """Erases the regions that turn autocast off from the graph that is being traced. They change nothing,
    and export drops a `no_grad` that begins inside one.
    """
    graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", "") == "_enter_autocast" and not node.args[2]:
            for mark in (*node.users, node):
                graph.erase_node(mark)


def fresh_symbols(call: Call) -> Symbols:
    """The symbols that an export of this call starts with, before it has assumed anything."""
    flat = _Flat(nn.Identity(), None)
    mode, (tensors,), *_ = make_fake_inputs(flat, (_examples(call),), {}, _dynamic_shapes(call))
    return Symbols(mode, _dimensions(call, tensors))


def _examples(call: Call) -> list[torch.Tensor]:
    grad = torch.is_grad_enabled()
    return [
        torch.empty(t.shape, dtype=t.dtype, device="cpu", requires_grad=grad and t.requires_grad)
        for t in call.tensors
    ]


def _dynamic_shapes(call: Call) -> Any:
    return (varying(call),) if call.tensors else None


def _cause(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if "fake tensor in the exported program constant" in str(error):
        return (
            "it reads a parameter or a buffer through a list, a dict or another object. Read it as an "
            "attribute of its module, or from an nn.ParameterList."
        )
    if is_data_dependent(error):
        return DATA_DEPENDENT
    kind = type(error).__name__
    return f"{kind}: {str(error).strip().splitlines()[0] if str(error).strip() else 'no message'}"


def varying(call: Call) -> list[dict[int, Any]]:
    """The first two dimensions of every tensor may vary, and so may any other that equals the length.

    A size of 1 is traced as it is, since a graph cannot tell whether it was meant to broadcast.
    """
    main = call.tensors[call.main].shape if call.main is not None else ()
    length = main[1] if len(main) > 1 else None
    return [
        {dim: Dim.AUTO for dim, n in enumerate(t.shape) if n > 1 and (dim < 2 or n == length)}
        for t in call.tensors
    ]


def _dimensions(call: Call, tensors: list[torch.Tensor]) -> tuple[Dimension, ...]:
    found: list[Dimension] = []
    for index, tensor in enumerate(tensors):
        for dim, n in enumerate(tensor.shape):
            if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol:
                name = ("batch", "seq")[dim] if index == call.main and dim < 2 else f"size_{index}_{dim}"
                found.append(Dimension(name, n.node.expr, n, index, dim))
    return tuple(found)


def shaped_like_main(call: Call) -> list[bool]:
    return [call.main is not None and t.shape == call.tensors[call.main].shape for t in call.tensors]


def _share_sizes(call: Call, tensors: list[torch.Tensor]) -> None:
    """Tensors of the main one's shape, such as labels and masks, are taken to keep it, by a guard."""
    for is_like_main, traced in zip(shaped_like_main(call), tensors, strict=True):
        if call.main is not None and is_like_main:
            for n, main in zip(traced.shape[:2], tensors[call.main].shape, strict=False):
                bool(n == main)


def _results(output: Any, findings: Findings) -> list[torch.Tensor]:
    paths, structure = flatten_output(output)
    tensors, findings.output_names = [], []
    for path, leaf in paths:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            name = getattr(path[0], "key", getattr(path[0], "name", None)) if path else None
            findings.output_names.append(str(name or "output"))
        elif not isinstance(leaf, (*PLAIN, *SYMBOLIC)):
            raise Refused(
                f"it returns a {type(leaf).__name__}. A compiled model returns tensors, numbers, text and "
                "None, or tuples, lists, dicts and dataclasses of them."
            )
    # A returned size is fixed by asking for it, which makes the trace conditional on it.
    plain = [x.node.pytype(x) if isinstance(x, SYMBOLIC) else x for _, x in paths]
    findings.returned = Returned(
        tuple(None if isinstance(x, torch.Tensor) else Fixed(x) for x in plain), structure
    )
    return tensors
