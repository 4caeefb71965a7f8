"""Traces one call signature of a model to a functional graph."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from parcomp.ir.functional import functionalise
from parcomp.ir.graph import placeholders, prune, refusal, sizes_in, untraceable, val
from parcomp.ir.program import Kind, Source, Trace
from parcomp.ir.sizes import Symbols
from parcomp.torch_private import FakeTensor, FakeTensorMode, load_tracer
from parcomp.trace import attention, huggingface, origin
from parcomp.trace.export import DATA_DEPENDENT, Around, export
from parcomp.trace.marks import refusing_marks
from parcomp.trace.signature import Call, Returned
from parcomp.trace.skeleton import skeleton

_ROOT = "model"
UNNAMED = "constant"  # the name of each constant that is no attribute of a module


def set_up(model: nn.Module) -> None:
    """Makes the changes to torch and transformers that a process's first trace would."""
    load_tracer()
    if huggingface.pretrained_parts(model):
        attention.register()


def capture(
    model: nn.Module, call: Call, compute: torch.dtype, around: Around = nullcontext
) -> tuple[Trace, Returned]:
    """The model's graph for calls like this one, in the present grad mode, with weights in `compute`.

    The model's own code runs inside `around`.
    """
    set_up(model)
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise untraceable(
                name, None, "it has a backward hook, which the compiled backward would never call."
            )
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values()) if name else ()
        if not all(map(huggingface.is_own_hook, hooks)):
            warnings.warn(
                f"the forward hook on {name!r} is traced. What it computes for the model is kept, and its "
                "other effects, such as logging or appending to a list, do not recur.",
                stacklevel=2,
            )
    try:
        return _capture(model, call, compute, around, fuse_attention=True)
    except attention.Unrecognised as reason:
        traced = _capture(model, call, compute, around, fuse_attention=False)
        warnings.warn(f"parcomp runs this model's own, slower attention: {reason}", stacklevel=2)
        return traced


def _capture(
    model: nn.Module, call: Call, compute: torch.dtype, around: Around, fuse_attention: bool
) -> tuple[Trace, Returned]:
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor, is_parameter: bool) -> torch.Tensor:
        shape, dtype = tensor.shape, compute if is_parameter else tensor.dtype
        with mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    with around():
        copy = skeleton(model, fake)
    huggingface.prepare(copy, call.with_tensors(call.tensors)[1])
    if fuse_attention:
        attention.install(copy)
    with refusing_marks((*model.parameters(), *model.buffers(), *call.tensors)):
        exported, findings = export(copy, call, compute, around)

    inputs = _Inputs(copy, call, exported, findings.outsiders)
    graph, outputs, written = functionalise(
        exported.graph_module, inputs.declare, lambda n: origin.of_node(n, _ROOT)
    )
    for target, value in written.items():
        _check_update(target, value)
    graph.output([*outputs, *written.values()])
    graph.output_node().meta["names"] = findings.output_names
    attention.finish(graph)
    prune(graph)
    attention.check_unread(graph)
    for node in graph.nodes:
        if free_unbacked_symbols([node.meta.get("val"), *(size.value for size in sizes_in([node]))]):
            raise refusal(node, DATA_DEPENDENT)

    traced_mode = val(placeholders(graph)[-1]).fake_mode
    # Export has closed its record of assumptions, and the passes have more to add.
    traced_mode.shape_env.frozen = False
    updated = tuple(target.meta["source"] for target in written)
    return Trace(graph, Symbols(traced_mode, findings.dimensions), updated), findings.returned


def _check_update(target: Node, value: Node) -> None:
    source = target.meta["source"]
    if source.kind is Kind.CONSTANT:
        raise refusal(value, f"it writes to {source.name!r}, a plain tensor. Register that as a buffer.")
    if source.kind is Kind.PARAMETER or target.meta["needs_grad"]:
        raise refusal(
            value, f"it writes in place to the {source.kind.value} {source.name!r}. Work on a clone."
        )


class _Inputs:
    """Declares one placeholder for each distinct tensor that the exported graph takes."""

    def __init__(
        self, copy: nn.Module, call: Call, exported: Any, outsiders: set[torch.UntypedStorage]
    ) -> None:
        self._call, self._constants, self._outsiders = call, exported.constants, outsiders
        self._specs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
        self._user = [name for name, spec in self._specs.items() if spec.kind is InputKind.USER_INPUT]
        self._state = dict(copy.named_parameters(remove_duplicate=False))
        self._state |= dict(copy.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        self._first_name = {id(tensor): name for name, tensor in reversed(self._state.items())}
        self._declared: dict[object, Node] = {}

    def declare(self, graph: Graph, old: Node) -> Node:
        key, source, requires_grad = self._identify(old)
        if key not in self._declared:
            node = self._declared[key] = graph.placeholder(old.name)
            node.meta.update(
                val=val(old), source=source, needs_grad=requires_grad and torch.is_grad_enabled()
            )
        return self._declared[key]

    def _identify(self, old: Node) -> tuple[object, Source, bool]:
        spec = self._specs[old.name]
        if spec.kind is InputKind.USER_INPUT:
            index = self._user.index(old.name)
            source = Source(Kind.INPUT, self._call.tensor_names[index], index)
            return index, source, self._call.tensors[index].requires_grad
        name = (spec.target or old.name).removeprefix(_ROOT + ".")
        if name in self._state:
            tensor = self._state[name]
            name = self._first_name[id(tensor)]
            kind = Kind.PARAMETER if isinstance(tensor, nn.Parameter) else Kind.BUFFER
            return name, Source(kind, name), kind is Kind.PARAMETER and tensor.requires_grad
        constant = self._constants.get(spec.target)
        if what := self._no_constant(constant, name):
            user = next(iter(old.users), old)
            where = origin.of_node(user, _ROOT)
            raise untraceable(
                where.get("module"),
                where.get("line"),
                f"it uses {what}, and is not registered with the model. Reach it as a parameter or a buffer "
                "of a module.",
            )
        # Equal small constants are one input, so that equal layers are called alike.
        is_literal = "lifted_tensor" in name and constant.numel() <= 16
        key = (constant.dtype, repr(constant.tolist())) if is_literal else ("constant", name)
        return (
            key,
            Source(Kind.CONSTANT, UNNAMED if "lifted_tensor" in name else name, constant=constant),
            False,
        )

    def _no_constant(self, value: Any, name: str) -> str | None:
        """What it is, if a graph may not keep it as it is now."""
        if type(value) is not torch.Tensor or value.requires_grad or value.is_meta:
            what = "a copy of a parameter or buffer" if isinstance(value, FakeTensor) else repr(name)
            return f"{what}, which needs a gradient or has no values"
        # Export keeps a parameter's `.data`, which does not show what it came from.
        if value.layout is torch.strided and value.untyped_storage() in self._outsiders:
            return "a parameter that would get no gradient and keep its present value"
        return None
