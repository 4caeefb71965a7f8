"""Names for generated code, taken from the model. Nothing of a model's text reaches the code unescaped."""

import keyword
import re
from collections.abc import Iterable

from torch.fx import Node

from parcomp.codegen.names_fp8 import fp8_name
from parcomp.ir.exchanges import ops
from parcomp.ir.graph import aten, is_item, packet, val
from parcomp.ir.program import Program, Segment, Span, Value, dying_values, span

_RESERVED = frozenset(
    (
        *keyword.kwlist,
        *("abs", "bool", "complex", "float", "int", "max", "min", "pow", "range", "round"),
        *(
            "aten",
            "backward",
            "device",
            "draw",
            "forward",
            "grads",
            "host",
            "i",
            "kernels",
            "math",
            "saved",
            "seeded",
        ),
        *("cp", "ep", "torch", "tp", "weights", "_"),
    )
)
_RESULTS = {
    ops.attention: ("attention", "lse", "attention_seed"),
    **dict.fromkeys((ops.spread_attention, ops.share_attention), ("attention", "lse", "attention_seed")),
    ops.split_rotary: ("q", "k", "v"),
    ops.split_rotary_backward: ("grad_qkv",),
    ops.norm_rotary: ("q", "k"),
    ops.norm_rotary_backward: ("grad_qkv", "grad_q_weight", "grad_k_weight"),
    ops.rms_norm_add: ("added", "rstd"),
    ops.dropout_add: ("added", "kept"),
    ops.dropout_backward: ("grad_dropped", "grad_bias"),
    ops.join_gradients: ("grad_joined", "grad_bias"),
    ops.linear_cross_entropy: ("loss_sum", "labelled", "loss_by_input", "loss_by_weight", "loss_by_bias"),
    ops.attention_mask: ("mask",),
    ops.route: ("order", "places", "ends"),
    ops.count_rows: ("traffic",),
    ops.regroup: ("by_expert", "by_rank", "own_ends"),
    ops.gated_rows: ("gated",),
    ops.gated_rows_backward: ("grad_gate_up", "grad_scales"),
    ops.permute: ("rows",),
    ops.unpermute: ("summed",),
    ops.reorder: ("reordered",),
    aten.native_dropout: ("dropped", "kept"),
    aten._to_copy: ("cast",),
}
_EXCHANGED = {
    ops.all_gather: "whole",
    ops.reduce_scatter: "part",
    ops.all_reduce: "sum",
    ops.own_part: "part",
    ops.pad_part: "padded",
    ops.once: "once",
    ops.own_tokens: "share",
    ops.pad_tokens: "padded",
    ops.gather_tokens: "whole",
    ops.scatter_tokens: "share",
    ops.to_heads: "by_heads",
    ops.to_tokens: "by_tokens",
    ops.sum_shares: "sum",
    ops.dispatch: "received",
    ops.combine: "returned",
}
_STATISTICS = {ops.rms_norm: ("rstd",), ops.layer_norm: ("mean", "rstd")}


class Scope:
    """Hands out identifiers that are valid and not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def take(self, wanted: str) -> str:
        base = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:48]
        base = base if base[:1].isalpha() else f"x{base}"
        name, number = base, 1
        while name in self._taken or name in _RESERVED:
            number += 1
            name = f"{base}_{number}"
        self._taken.add(name)
        return name

    def free(self, name: str) -> None:
        self._taken.discard(name)


def comment(text: str) -> str:
    """Text that cannot end the comment it is put in, nor pass for a declaration of the file's encoding."""
    return re.sub("(?<=coding)(?=[:=])", " ", text.encode("unicode_escape").decode("ascii"))


def name_values(program: Program) -> dict[Value, str]:
    """A value takes over the name of one that its step reads last, so that layers can share a loop."""
    scope = Scope(program.symbols.names())

    def take(wanted: str) -> str:
        # Backward calls a value's gradient grad_<name>, which no value may be called.
        return scope.take(re.sub(r"^[^A-Za-z0-9]*grad(?=[^A-Za-z0-9]|$)", "gradient", wanted))

    names = {value: take(value.name.rpartition(".")[2]) for value in program.inputs}
    for step, dying in zip(program.steps, dying_values(program), strict=True):
        for value in dying:
            scope.free(names[value])
        for value, node in zip(step.outputs, step.segment.outputs, strict=True):
            names[value] = take(value.name or _role(node))
    return names


def _role(node: Node) -> str:
    origin = node
    while packet(origin) in (aten._to_copy, aten.mul, aten.reshape) and len(origin.all_input_nodes) == 1:
        origin = origin.all_input_nodes[0]
    is_table = packet(origin) in (aten.cos, aten.sin)
    return "hidden" if val(node).is_floating_point() and not is_table else _wanted(origin, {})


def name_nodes(segment: Segment, inputs: list[str], outputs: list[str], scope: Scope) -> dict[Node, str]:
    names = {node: scope.take(name) for node, name in zip(segment.inputs, inputs, strict=True)}
    for cotangent, name in zip(segment.cotangents, outputs, strict=True):
        if cotangent is not None:
            names[cotangent] = scope.take(f"grad_{name}_out" if name in inputs else f"grad_{name}")
    for weight in segment.weights:
        names[weight] = scope.take("_".join(_weight_name(span(weight))))
    preferred = {
        x: f"{name}_out" if name in inputs else name for x, name in zip(segment.outputs, outputs, strict=True)
    }
    preferred |= {grad: f"grad_{names[x]}" for x, grad in segment.weight_grads.items()}
    for node in dict.fromkeys((*segment.forward, *segment.backward, *segment.byproducts.values())):
        if not isinstance(val(node), tuple | list):
            names[node] = scope.take(preferred.get(node) or _wanted(node, names))
    return names


def _weight_name(weight: Span) -> tuple[str, str]:
    """(module, attribute): q_proj.weight, k_proj.weight and v_proj.weight give (qkv_proj, weight)."""
    paths = [("", *name.split("."))[-2:] for name in weight.names]
    modules = [path[-2] for path in paths]
    if len(modules) == 1:
        return modules[0], paths[0][-1]
    suffix = "_" + modules[0].rpartition("_")[2]
    suffix = suffix if all(module.endswith(suffix) for module in modules) else ""
    stems = [module.removesuffix(suffix) for module in modules]
    return ("" if all(len(stem) == 1 for stem in stems) else "_").join(stems) + suffix, paths[0][-1]


def _wanted(node: Node, names: dict[Node, str]) -> str:
    if node.op == "placeholder":
        return "value"
    call, index = (node.all_input_nodes[0], node.args[1]) if is_item(node) else (node, 0)
    assert isinstance(index, int)
    op = packet(call)
    module = next((_weight_name(span(x))[0] for x in call.all_input_nodes if "span" in x.meta), "")
    name = getattr(op, "__name__", "value")
    if wanted := fp8_name(call, index, names):
        return wanted
    if op in _RESULTS:
        return _RESULTS[op][index]
    for reader in (x for x in node.users if packet(x) is ops.attention and node in x.args[:3]):
        return "qkv"[reader.args.index(node)]
    if op is ops.activation:
        return str(call.args[1])
    if op in _EXCHANGED:
        return f"{names.get(call.all_input_nodes[0], 'value')}_{_EXCHANGED[op]}"
    if op in _STATISTICS and index:
        return _STATISTICS[op][index - 1]
    if module and op in (ops.linear, aten.embedding, *_STATISTICS):
        return module
    if op in (ops.grouped_linear, ops.grouped_input_grad) and "span" in call.all_input_nodes[1].meta:
        stem = _weight_name(span(call.args[1]))[1]
        return stem if op is ops.grouped_linear else f"grad_{stem}_input"
    if module and op is ops.linear_input_grad:
        return f"grad_{module}_input"
    if name.endswith("_backward") and index + 1 < len(call.all_input_nodes):
        return f"grad_{names.get(call.all_input_nodes[index + 1], 'input')}"
    return str(name)
